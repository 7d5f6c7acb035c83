//! Learns what a template can show, by rendering small conversations.

mod needs;
mod prober;
mod profile;
mod reasoning;

pub(crate) use needs::{SystemPlace, TextPlace, ToolNeeds, TurnNeeds};
pub(crate) use prober::{FIRST, Prober, answer, question, quotes};
pub(crate) use profile::TemplateProfile;
