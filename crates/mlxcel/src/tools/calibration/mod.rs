//! What a calibrated conversion adds to a plain one: a text, and a measure of what was lost.

mod given_text;
mod own_text;
mod run;

pub(super) use run::Sample;
pub use run::{Calibrated, Calibration, CalibrationStage};
