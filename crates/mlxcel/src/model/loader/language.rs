//! Loading a language model and its draft: measure, download, start the engine.

use std::path::Path;
use std::sync::Arc;

use mlxcel_core::Result;
use mlxcel_hub::Part;

use super::memory::weighed;
use super::{Loader, Surveyed};
use crate::engine::machine::Memory;
use crate::engine::{Claim, Engine, EngineConfig, Ledger, Settings, revision};
use crate::model::digest::ModelDigest;
use crate::model::generation_config::GenerationConfig;
use crate::model::kind::ModelKind;
use crate::model::source::Located;
use crate::request::read_tokenizer;
use crate::{Model, Tokenizer};

impl Loader {
    pub(super) fn load_within(&self, ledger: &Arc<Ledger>) -> Result<Model> {
        self.load_fetched(&self.fetch(ledger.memory)?, ledger)
    }

    /// Loads the model, and begins a digest of its files and of the settings that can change an answer.
    #[doc(hidden)]
    pub fn load_with_digest(&self) -> Result<(Model, ModelDigest)> {
        let ledger = Ledger::of_process();
        let surveyed = self.fetch(ledger.memory)?;
        let model = self.load_fetched(&surveyed, &ledger)?;
        let Settings { precision, kernels, kv_bits, .. } = self.settings()?;
        let limits = (model.context_length(), self.max_image_tiles);
        // Not the processor: a batch may go on on another machine of the same kind.
        let code = (revision(&surveyed.target.checkpoint.config), kernels.name() == "mlx");
        let settings = format!("{:?}", (code, precision, kv_bits, limits));
        let folder = surveyed.target.checkpoint.folder;
        Ok((model, ModelDigest::begin(settings, folder, self.adapter.clone())))
    }

    fn load_fetched(&self, surveyed: &Surveyed, ledger: &Arc<Ledger>) -> Result<Model> {
        if self.hosts.is_some() {
            return self.load_as_first_host(surveyed, ledger);
        }
        let Surveyed { target, draft, claim } = surveyed;
        let config = self.engine_config(target, draft.as_ref(), *claim, ledger)?;
        self.start(config, surveyed, ledger)
    }

    /// Downloads what the cache lacks, unless the model could not load.
    pub(super) fn fetch(&self, memory: Memory) -> Result<Surveyed> {
        let settings = self.settings()?;
        let target = self.survey_own(&settings)?;
        let of_draft = settings.for_draft_of(&target.checkpoint);
        let draft = self.draft.as_ref().map(|name| self.survey(name, &of_draft)).transpose()?;
        self.claim_with_draft(&target, draft.as_ref(), memory)?;
        self.apply_threads(&settings)?;
        let target = weighed(target.fetch(&Part::ALL, &settings)?, &settings);
        let draft = draft.map(|draft| draft.fetch(&Part::ALL, &of_draft)).transpose()?;
        let draft = draft.map(|draft| weighed(draft, &of_draft));
        // Again, since cached commits may have stood in for those that were surveyed.
        let claim = self.claim_with_draft(&target, draft.as_ref(), memory)?;
        Ok(Surveyed { target, draft, claim })
    }

    pub(super) fn start(
        &self,
        config: EngineConfig,
        Surveyed { target, draft, .. }: &Surveyed,
        ledger: &Arc<Ledger>,
    ) -> Result<Model> {
        // Both take a while, so the tokenizer loads while the engine reads the weights.
        let starting = Engine::start(config, ledger)?;
        let tokenizer = self.read_tokenizer(target, draft.as_ref());
        let generation_config = GenerationConfig::read(&target.checkpoint.folder, &target.layout);
        let engine = starting.wait()?;
        if let Some(folder) = &self.adapter {
            engine.load_adapter(folder, true)?;
        }
        // Reading a large tokenizer leaves much of the heap unused.
        crate::engine::trim_heap();
        Ok(Model::new(engine, tokenizer?, generation_config?))
    }

    pub(super) fn engine_config(
        &self,
        target: &Located,
        draft: Option<&Located>,
        claim: Claim,
        ledger: &Ledger,
    ) -> Result<EngineConfig> {
        let settings = self.settings()?;
        Ok(EngineConfig {
            checkpoint: target.checkpoint.clone(),
            draft: draft.map(|draft| draft.checkpoint.clone()),
            context_length: self.context_of(target),
            settings,
            limits: self.limits_within(ledger.budget_alone(claim)),
            disk: self.disk.clone(),
            claim,
            ring: None,
        })
    }

    pub(super) fn read_tokenizer(
        &self,
        target: &Located,
        draft: Option<&Located>,
    ) -> Result<Tokenizer> {
        let tokenizer = read_tokenizer(&target.checkpoint.folder, self.max_image_tiles)?;
        // An assistant reads the model's own embeddings, and needs no tokenizer.
        if let Some(draft) = draft.filter(|draft| draft.layout.prediction().is_none()) {
            tokenizer
                .vocabulary()
                .check_draft(read_tokenizer(&draft.checkpoint.folder, None)?.vocabulary())?;
        }
        tokenizer.with_default_adapter(self.adapter.as_deref())
    }

    pub(crate) fn survey_own(&self, settings: &Settings) -> Result<Located> {
        self.survey(&self.source, settings)
    }

    pub(super) fn survey(&self, name: &Path, settings: &Settings) -> Result<Located> {
        let source = self.locate(name)?;
        self.kind_in(&source)?.require(ModelKind::Language)?;
        Located::survey(source, settings)
    }
}
