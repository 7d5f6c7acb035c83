//! The prefix cache on disk.

use std::path::PathBuf;

use clap::Args;
use mlxcel::Loader;

use super::model::parse_size;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct DiskCacheArgs {
    /// Keep the prefix cache in this folder, so that it outlives a restart
    #[arg(long, value_name = "FOLDER")]
    prefix_cache_dir: Option<PathBuf>,

    /// The most that the files in that folder may take [default: 10GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "prefix_cache_dir")]
    prefix_cache_dir_size: Option<u64>,
}

impl DiskCacheArgs {
    pub fn apply(&self, mut loader: Loader) -> Loader {
        if let Some(folder) = &self.prefix_cache_dir {
            loader = loader.prefix_cache_dir(folder);
        }
        if let Some(bytes) = self.prefix_cache_dir_size {
            loader = loader.prefix_cache_dir_bytes(bytes);
        }
        loader
    }
}
