//! What comes before a step's passes: its plan, the state that prompts start from, and the disk.

use std::time::Duration;

use super::Scheduler;
use crate::cache::Place;
use crate::generate::caches::Caches;
use crate::generate::plan::{Extras, Pass, Plan, PlanInput, Start, plan};
use crate::generate::reuse::Reuse;
use crate::generate::run::{Runner, guarded};
use crate::generate::task::{Phase, Task};
use crate::generate::{Event, persist};
use crate::{DiskCache, LanguageModel, Layout, Result, SequenceId};

impl Scheduler {
    pub(super) fn plan(&mut self, model: &dyn LanguageModel) -> Plan {
        self.survey(model, |snapshot, reuse| {
            plan(snapshot, &|id, older| reuse.find_start(id, older))
        })
    }

    /// Does all that comes before the passes of `plan`, and returns those.
    pub(super) fn prepare(&mut self, model: &dyn LanguageModel, plan: Plan) -> Vec<Pass> {
        let (mut runner, prefixes) = self.runner(model);
        let mut arrangement = plan.arrangement;
        let prepared = guarded(|| {
            for id in plan.admitted {
                runner.task(id).enter(Phase::Admitted);
            }
            for (id, start) in plan.starts {
                if let Some(source) = start.source {
                    prefixes.touch(source);
                }
                begin(&mut runner, id, start)?;
            }
            // Only now, since one of these may have been a source.
            for id in plan.preempted {
                runner.restart(id, Phase::Waiting);
            }
            for id in plan.undrafted {
                runner.drop_draft(id);
            }
            for (id, count) in plan.snapshot_room {
                runner.task(id).snapshot_room = count;
                runner.caches.thin_snapshots(id, count);
            }
            prefixes.shrink_to(&mut runner.caches, plan.prefix_cache_bytes);
            arrangement
                .places
                .extend(prefixes.take_uncompacted().into_iter().map(|id| (id, Place::Compact)));
            runner.caches.arrange(arrangement)
        });
        if prepared.is_ok() {
            return plan.passes;
        }
        self.start_afresh(std::iter::empty());
        Vec::new()
    }

    pub(super) fn ask_disk(&mut self, model: &dyn LanguageModel) {
        let is_admitted = |task: &Task| matches!(task.phase, Phase::Admitted);
        if self.disk.is_none() || !self.tasks.values().any(is_admitted) {
            return;
        }
        for (id, known) in self.survey(model, |_, reuse| reuse.disk_lookups()) {
            if let (Some(disk), Some(task)) = (&self.disk, self.tasks.get_mut(&id)) {
                let draft = self.draft.as_ref().map(|draft| &draft.layout);
                let capacity = self.cache.sequence(id).capacity;
                persist::look_up(disk, task, known, capacity, &self.layout, draft);
            }
        }
    }

    pub(super) fn receive_from_disk(&mut self, wait: Duration) {
        let mut caches = Caches { target: &mut self.cache, draft: self.draft.as_mut() };
        persist::receive(&mut self.tasks, &mut caches, &self.layout, wait);
    }

    pub(super) fn extras(&self) -> Extras {
        let unwritten = self.disk.as_ref().map(DiskCache::unwritten).unwrap_or_default();
        // One that the prefix cache has cut is a copy.
        let shared = unwritten.iter().filter(|(id, bytes)| self.prefixes.bytes_of(*id) >= *bytes);
        Extras {
            scratch_bytes: self.scratch_bytes,
            unwritten_bytes: unwritten.iter().map(|(_, bytes)| bytes).sum(),
            shared_bytes: shared.map(|(_, bytes)| bytes).sum(),
            prefix_cache_bytes: self.prefixes.bytes(),
        }
    }

    /// Has `decide` look at the tasks, and at what they could reuse.
    fn survey<T>(
        &mut self,
        model: &dyn LanguageModel,
        decide: impl FnOnce(&PlanInput, &Reuse) -> T,
    ) -> T {
        let limits = self.limits;
        let has_disk = self.disk.is_some();
        let extras = self.extras();
        let (runner, prefixes) = self.runner(model);
        let snapshot = runner.snapshot(limits, extras);
        let forgets = snapshot.layout.forgets() || snapshot.draft.is_some_and(Layout::forgets);
        let reuse = Reuse {
            layout: runner.layout,
            caches: &runner.caches,
            tasks: runner.tasks,
            sources: prefixes
                .ids()
                .chain(snapshot.sequences.iter().map(|status| status.id))
                .collect(),
            keeps_snapshots: forgets && (limits.prefix_cache_bytes > 0 || has_disk),
            has_disk,
        };
        decide(&snapshot, &reuse)
    }
}

fn begin(
    runner: &mut Runner,
    id: SequenceId,
    Start { source, reused, continues, snapshots, .. }: Start,
) -> Result<()> {
    match source {
        // From the disk, in buffers of its own.
        Some(source) if source == id => runner.caches.restore(id, reused),
        Some(source) => runner.caches.fork(source, id, reused)?,
        None => runner.caches.remove(id),
    }
    if !continues {
        let history_len = runner.task(id).history_len;
        runner.caches.each().for_each(|cache| cache.sequence(id).branch_len = history_len);
    }
    let pins = runner.task(id).pins.clone();
    runner.caches.each().for_each(|cache| cache.sequence(id).pins.clone_from(&pins));
    if !runner.task(id).has_draft() {
        runner.caches.remove_draft(id);
    }
    let task = runner.task(id);
    task.enter(Phase::Prefilling);
    task.prompt.snapshots = snapshots;
    if !task.prompt_is_read {
        for sample in runner.samples(id) {
            runner.task(sample).events.push_back(Event::Reused(reused));
        }
    }
    Ok(())
}
