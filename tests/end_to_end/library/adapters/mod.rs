//! LoRA adapters in a program.

mod life_cycle;
mod prefixes;
