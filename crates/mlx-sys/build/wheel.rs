//! Apple's builds of MLX, and which of them a target gets.

/// The version of MLX. mlx-rs 0.33 is made for 0.32.2, and `prelude.h` bridges the difference.
#[cfg_attr(test, allow(dead_code))]
pub const VERSION: &str = "0.32.5";

#[derive(Debug, PartialEq)]
pub struct Wheel {
    pub package: &'static str,
    pub platform: &'static str,
    pub sha256: &'static str,
}

const LINUX_X86: Wheel = Wheel {
    package: "mlx-cpu",
    platform: "manylinux_2_35_x86_64",
    sha256: "4fb802611c867df9f2b5a6b4d7bf233c7732c550ec40e93838da256f111e41e3",
};
const LINUX_ARM: Wheel = Wheel {
    package: "mlx-cpu",
    platform: "manylinux_2_35_aarch64",
    sha256: "60477f5f7228010d39e01185cd45f7e8a461f44d5073ed6bb4fadc79f3da176a",
};
const MACOS_14: Wheel = Wheel {
    package: "mlx-metal",
    platform: "macosx_14_0_arm64",
    sha256: "c662c3543b9c5da2cbe121269cdf099d14447a48dac2d4d3e96965df3629c787",
};
/// The only build with kernels for the M5's accelerator. Despite its tag, it needs macOS 26.2.
const MACOS_26: Wheel = Wheel {
    package: "mlx-metal",
    platform: "macosx_26_0_arm64",
    sha256: "b63657c86bcdce634536717b2415464da7b944ef09134cb96e90b3dc8ad043eb",
};

impl Wheel {
    /// `macos` is the version of the building machine, such as `26.1`, if that is a Mac.
    pub fn choose(os: &str, arch: &str, macos: Option<&str>) -> Option<Self> {
        let numbers = macos.unwrap_or_default().trim().split('.');
        let version: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
        match (os, arch) {
            ("linux", "x86_64") => Some(LINUX_X86),
            ("linux", "aarch64") => Some(LINUX_ARM),
            ("macos", "aarch64") if version >= vec![26, 2] => Some(MACOS_26),
            ("macos", "aarch64") => Some(MACOS_14),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_gets_the_newest_build_that_it_can_load() {
        let wheel = |version| Wheel::choose("macos", "aarch64", version);
        for version in [None, Some("14.0"), Some("15.7.2"), Some("26"), Some("26.1.9\n")] {
            assert_eq!(wheel(version), Some(MACOS_14), "{version:?}");
        }
        for version in ["26.2\n", "26.2.1", "26.10", "27.0"] {
            assert_eq!(wheel(Some(version)), Some(MACOS_26), "{version}");
        }
    }
}
