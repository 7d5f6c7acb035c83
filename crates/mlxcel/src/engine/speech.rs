//! The run loop of a speech model. It encodes one window at a time, and core's scheduler decodes all
//! the encoded windows as one batch.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use mlxcel_core::generate::{Event, Limits, Scheduler, SchedulerConfig, Update};
use mlxcel_core::{Error, LanguageModel, Result, SequenceId};
use mlxcel_models::speech::Whisper;
use mlxcel_text::speech::WindowOutput;

use super::handle::{Status, Worker};
use super::window::{Decoding, Window};
use crate::load::{Fetched, Resident, SpeechSpec};
use crate::memory::Account;
use crate::threads::catch_panic;

/// Where a window's outcome goes. A caller that has given up drops the other end.
pub(crate) type Reply = flume::Sender<Result<WindowOutput>>;

/// Fields are dropped in order, so whatever uses the weights comes before what accounts for them.
pub(crate) struct SpeechWorker {
    waiting: VecDeque<(Window, Reply)>,
    running: HashMap<SequenceId, (Decoding, Reply)>,
    scheduler: Scheduler<'static>,
    batch_size: usize,
    spec: SpeechSpec,
    model: Resident<Whisper>,
    account: Account,
}

impl Worker for SpeechWorker {
    fn step(&mut self) -> Result<()> {
        self.waiting.retain(|(_, reply)| !reply.is_disconnected());
        for (id, _) in self.running.extract_if(|_, (_, reply)| reply.is_disconnected()) {
            self.scheduler.cancel(id);
        }
        self.account.record(self.held_bytes(), !self.is_idle());
        let budget = self.account.step_budget();
        if self.has_room(budget)
            && let Some((window, reply)) = self.waiting.pop_front()
        {
            self.account.record(self.bytes_of(self.running.len() + 1), true);
            let started = catch_panic(|| Decoding::start(window, &self.model)).flatten();
            self.go_on(started, reply);
        }
        let [cross_kv, cache] = self.spec.window_bytes;
        let others = self.spec.encoding_bytes + cross_kv * self.running.len() as u64;
        self.scheduler.set_cache_budget(budget.saturating_sub(others).max(cache));
        self.decode();
        self.account.record(self.held_bytes(), !self.is_idle());
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.scheduler.is_idle()
    }

    fn status(&self) -> Status {
        Status { running: self.running.len(), waiting: self.waiting.len(), ..Status::default() }
    }

    fn fail(self, error: &Error) {
        let running = self.running.into_values().map(|(_, reply)| reply);
        for reply in running.chain(self.waiting.into_iter().map(|(_, reply)| reply)) {
            _ = reply.send(Err(error.clone()));
        }
    }
}

impl SpeechWorker {
    pub fn load(fetched: Fetched<SpeechSpec>, account: Account) -> Result<Self> {
        let Fetched { spec, options, .. } = fetched;
        let (model, batch_size) = (spec.load()?, options.batch_size());
        let config = SchedulerConfig {
            // Each window is heard once, so no later prompt could start from its state.
            limits: Limits { batch_size, cache_bytes: spec.window_bytes[1], prefix_cache_bytes: 0 },
            kernels: spec.settings.kernels,
            ..SchedulerConfig::default()
        };
        let decoder: Rc<dyn LanguageModel> = model.decoder.clone();
        let scheduler = Scheduler::new(decoder, config)?;
        let (waiting, running) = Default::default();
        Ok(Self { waiting, running, scheduler, batch_size, spec, model, account })
    }

    pub fn accept(&mut self, window: Window, reply: Reply) {
        self.waiting.push_back((window, reply));
    }

    /// Whether one more window may start. A window that is alone always may.
    fn has_room(&self, budget: u64) -> bool {
        let count = self.running.len();
        count == 0 || count < self.batch_size && self.bytes_of(count + 1) <= budget
    }

    fn bytes_of(&self, windows: usize) -> u64 {
        self.spec.encoding_bytes + self.spec.window_bytes.iter().sum::<u64>() * windows as u64
    }

    fn held_bytes(&self) -> u64 {
        self.spec.window_bytes[0] * self.running.len() as u64 + self.scheduler.load().cache_bytes
    }

    /// Submits a window's next attempt, or else replies with its outcome.
    fn go_on(&mut self, decoding: Result<Decoding>, reply: Reply) {
        let submitted = decoding.and_then(|mut decoding| {
            let request = decoding.next_attempt()?;
            let submit = |request| self.scheduler.submit_across(&request, &decoding.cross_kv);
            Ok((request.map(submit).transpose()?, decoding))
        });
        match submitted {
            Ok((Some(id), decoding)) => _ = self.running.insert(id, (decoding, reply)),
            Ok((None, decoding)) => {
                _ = reply.send(catch_panic(|| decoding.finish(&self.model)).flatten());
            }
            Err(error) => _ = reply.send(Err(error)),
        }
    }

    fn decode(&mut self) {
        let mut finished = Vec::new();
        self.scheduler.step(&mut |id, update| match update {
            Update::Event(Event::Token(token)) => {
                self.running
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|(decoding, _)| decoding.take(&token));
            }
            Update::Event(_) => {}
            Update::Finished(ending) => finished.extend(self.running.remove(&id).zip(Some(ending))),
        });
        for ((decoding, reply), ending) in finished {
            self.go_on(ending.map(|_| decoding), reply);
        }
    }
}
