//! One model over several processes, on loopback.

mod answers;
mod failures;
mod refusals;
mod support;
