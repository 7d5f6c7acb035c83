//! The matmul in each format, and attention, with each kind of vector that this processor has.

#[cfg(target_arch = "x86_64")]
mod on_x86;

#[cfg(target_arch = "x86_64")]
fn main() -> Result<(), mlx_rs::error::Exception> {
    on_x86::main()
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {}
