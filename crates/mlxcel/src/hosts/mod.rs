//! The connections between the hosts of a model that is split by layers (pipeline parallelism).
//!
//! The hosts form a ring. [`Ring`] carries a pass's messages through MLX, and a heartbeat on a TCP
//! connection beside it notices a host that has failed. `load::split` decides who runs which layers.

mod addresses;
mod description;
mod handshake;
mod heartbeat;
mod ring;

pub(crate) use addresses::Hosts;
pub(crate) use description::Description;
pub(crate) use ring::Ring;
