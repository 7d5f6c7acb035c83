//! Feed-forward networks: the dense MLP, and the mixture of experts (MoE).

mod expert_stack;
mod experts;
mod mlp;
mod router;

pub use experts::Experts;
pub use mlp::{Mlp, MlpSpec};
pub use router::{Balancing, Router, Scores};
