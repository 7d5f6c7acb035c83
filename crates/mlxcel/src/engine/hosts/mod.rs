//! The other hosts of a model that is split by layers.

mod addresses;
mod description;
mod heartbeat;
mod meeting;
mod ring;

pub(crate) use addresses::Hosts;
pub(crate) use description::Description;
pub(crate) use ring::Ring;
