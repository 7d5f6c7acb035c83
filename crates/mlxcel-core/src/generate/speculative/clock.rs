//! Times decode passes without ever making the host wait for that.
//!
//! A pass's time runs from the arrival of the previous pass's tokens to the arrival of its own, so it
//! includes the drafting.

use std::time::Instant;

use super::cost::{BatchClass, PassShape, PassTimes};

#[derive(Default)]
pub(in crate::generate) struct PassClock {
    pub(super) times: PassTimes,
    last_arrival: Option<Instant>,
    /// The pass whose tokens the host has not seen yet.
    in_flight: Option<PassShape>,
}

impl PassClock {
    /// Describes a pass that has just been launched.
    pub fn launched(
        &mut self,
        batch: BatchClass,
        draft_rows: usize,
        by_network: bool,
    ) -> PassShape {
        self.times.count(batch);
        PassShape { batch, draft_rows, by_network, follows_a_wait: self.in_flight.is_none() }
    }

    /// Notes that the next tokens to arrive are those of `pass`.
    pub fn expect(&mut self, pass: PassShape) {
        self.in_flight = Some(pass);
    }

    /// Notes that the host has the tokens of the expected pass, if there is one. It has waited for
    /// them either before or after it queued the next pass.
    pub fn arrived(&mut self, is_next_queued: bool) {
        let Some(pass) = self.in_flight.take() else { return };
        let now = Instant::now();
        // Queueing a pass can hold the host up, which shifts time between the two passes around a
        // change from waiting to running ahead, or back.
        let is_steady = pass.follows_a_wait != is_next_queued;
        if let Some(start) = self.last_arrival.replace(now).filter(|_| is_steady) {
            self.times.record(pass, now - start);
        }
    }

    /// Starts anew after other work, such as a prefill, which has left the device idle.
    pub fn restart(&mut self) {
        self.in_flight = None;
        self.last_arrival = Some(Instant::now());
    }
}
