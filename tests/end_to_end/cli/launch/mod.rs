//! `mlxcel launch`, with stand-ins for the agents.

mod servers;
mod settings;
mod signals;
mod stand_in;
