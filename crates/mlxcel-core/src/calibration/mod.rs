//! Calibrated quantisation: rounding that keeps each linear layer's outputs close to the original's on
//! a sample of text. It takes forward passes only, and knows nothing of families.

mod allocation;
mod calibrator;
mod factor;
mod hessian;
mod rounding;
mod samples;
#[cfg(test)]
mod tests;

pub use calibrator::{Calibrator, Coverage, Stage, spare_bits};
