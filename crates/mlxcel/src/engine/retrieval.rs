//! The run loop of an embedder or a reranker. Between passes it keeps only the prefixes that
//! a request's later texts share.

use std::collections::VecDeque;

use mlxcel_base::describe_bytes;
use mlxcel_core::{Error, ErrorKind, Result};
use mlxcel_models::retrieval::{RetrievalModel, Text};

use super::handle::Worker;
use super::passes::Extent;
use crate::load::{Resident, RetrievalSpec};
use crate::memory::Account;
use crate::threads::catch_panic;

type Vectors = Vec<Vec<f32>>;

/// Some of one caller's texts, which go through the model together.
pub(crate) struct Pass {
    pub texts: Vec<Text>,
    pub reply: flume::Sender<Result<Vectors>>,
}

/// Fields are dropped in order, so the weights come before what accounts for them.
pub(crate) struct RetrievalWorker {
    waiting: VecDeque<Pass>,
    /// The most tokens in a pass.
    pass_tokens: usize,
    spec: RetrievalSpec,
    model: Resident<RetrievalModel>,
    account: Account,
}

impl Worker for RetrievalWorker {
    /// Runs the oldest pass, merged with as many of the next as fit.
    fn step(&mut self) -> Result<()> {
        let Some(first) = self.waiting.pop_front() else {
            return Ok(());
        };
        let mut extent = extent_of(&first.texts);
        let mut passes = vec![first];
        while let Some(pass) = self.waiting.pop_front_if(|pass| {
            extent = extent.join(extent_of(&pass.texts));
            extent.tokens() <= self.pass_tokens
        }) {
            passes.push(pass);
        }
        self.answer(&passes);
        drop(passes);
        self.model.release_prefixes(false);
        self.account.record(self.model.prefix_bytes(&[]), false);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl RetrievalWorker {
    pub fn load(spec: RetrievalSpec, pass_tokens: usize, account: Account) -> Result<Self> {
        Ok(Self { waiting: VecDeque::new(), pass_tokens, model: spec.load()?, spec, account })
    }

    pub fn accept(&mut self, pass: Pass) {
        self.waiting.push_back(pass);
    }

    /// If a shared pass fails, its parts run one by one, so that only the one at fault gets the error.
    fn answer(&mut self, passes: &[Pass]) {
        let texts = Vec::from_iter(passes.iter().flat_map(|pass| &pass.texts).cloned());
        match (catch_panic(|| self.run(&texts)).flatten(), passes) {
            (Ok(vectors), _) => {
                let mut vectors = vectors.into_iter();
                for pass in passes {
                    _ = pass.reply.send(Ok(vectors.by_ref().take(pass.texts.len()).collect()));
                }
            }
            (Err(error), [only]) => _ = only.reply.send(Err(error)),
            (Err(_), _) => passes.chunks(1).for_each(|alone| self.answer(alone)),
        }
    }

    /// Halves a pass that does not fit the memory budget.
    fn run(&mut self, texts: &[Text]) -> Result<Vectors> {
        let longest = texts.iter().map(Text::token_count).max().unwrap_or(0);
        let pass_bytes = self.spec.pass_bytes(texts.len(), longest);
        let budget = self.account.request_budget();
        if texts.len() == 1 && pass_bytes.saturating_add(self.model.prefix_bytes(texts)) > budget {
            self.model.release_prefixes(true);
        }
        let needed = pass_bytes.saturating_add(self.model.prefix_bytes(texts));
        if needed <= budget {
            self.account.record(needed, true);
            return self.model.run(texts);
        }
        if texts.len() > 1 {
            let (first, second) = texts.split_at(texts.len() / 2);
            return Ok([self.run(first)?, self.run(second)?].concat());
        }
        let message = format!(
            "a text of {longest} tokens needs {} beside the weights, but {} is left; pass a lower \
             --context-length or a higher --memory-limit",
            describe_bytes(needed),
            describe_bytes(budget)
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}

fn extent_of(texts: &[Text]) -> Extent {
    Extent::of(texts.iter().map(|text| text.ids.len()))
}
