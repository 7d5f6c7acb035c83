//! Holds new requests back while the server is paused.

use tokio::sync::watch;

#[derive(Default)]
struct Traffic {
    is_paused: bool,
    /// Set once the server is stopping. It can then no longer be paused, since nobody could resume it.
    is_open_for_good: bool,
    /// The requests that are past the gate and have not ended.
    passes: usize,
}

#[derive(Clone, Default)]
pub(crate) struct Gate(watch::Sender<Traffic>);

/// A request that the gate has let through, and that has not ended.
pub(super) struct Pass(Gate);

impl Gate {
    pub fn pause(&self) {
        self.0.send_modify(|traffic| traffic.is_paused = !traffic.is_open_for_good);
    }

    pub fn resume(&self) {
        self.0.send_modify(|traffic| traffic.is_paused = false);
    }

    pub fn open_for_good(&self) {
        self.0.send_modify(|traffic| traffic.is_open_for_good = true);
        self.resume();
    }

    pub fn is_paused(&self) -> bool {
        self.0.borrow().is_paused
    }

    /// Waits until no request runs. Gives `false` if the pause ends before that.
    pub async fn drain(&self) -> bool {
        let mut changes = self.0.subscribe();
        let end = changes.wait_for(|traffic| !traffic.is_paused || traffic.passes == 0).await;
        end.is_ok_and(|traffic| traffic.is_paused)
    }

    pub(super) fn try_pass(&self) -> Option<Pass> {
        let mut has_passed = false;
        // Nobody waits for the count to rise, so no waiter is notified.
        self.0.send_if_modified(|traffic| {
            has_passed = !traffic.is_paused;
            traffic.passes += usize::from(has_passed);
            false
        });
        has_passed.then(|| Pass(self.clone()))
    }

    pub(super) async fn pass(&self) -> Pass {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(pass) = self.try_pass() {
                return pass;
            }
            _ = changes.changed().await;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.0.send_if_modified(|traffic| {
            traffic.passes -= 1;
            traffic.passes == 0
        });
    }
}
