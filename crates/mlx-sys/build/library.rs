//! Finds MLX, or unpacks Apple's wheel into the user's data folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::{Result, run};

/// The version that mlx-rs 0.33 is made for.
const VERSION: &str = "0.32.2";

struct Wheel {
    package: &'static str,
    platform: &'static str,
    sha256: &'static str,
}

const LINUX_X86: Wheel = Wheel {
    package: "mlx-cpu",
    platform: "manylinux_2_35_x86_64",
    sha256: "fc5d31b90fc4f457b2f9614ed45651a567d22a6a11a03d114a90a4e10bdd8878",
};
const LINUX_ARM: Wheel = Wheel {
    package: "mlx-cpu",
    platform: "manylinux_2_35_aarch64",
    sha256: "d0f94625588b51a878786dd51cec5617894ce586cf3c94645ce1b64e24c27c0b",
};
const MACOS_14: Wheel = Wheel {
    package: "mlx-metal",
    platform: "macosx_14_0_arm64",
    sha256: "3825fff379dbc107dd3413e564a06caeaa24819910ec49c0439e454c06a1b9b8",
};
/// The only build with kernels for the M5's accelerator.
const MACOS_26: Wheel = Wheel {
    package: "mlx-metal",
    platform: "macosx_26_0_arm64",
    sha256: "e6abeac9ac5265830c9c1541b6f96e9be37a85c2446763a46ad466c63a3837ab",
};

/// The folder that holds MLX's `include` and `lib`.
pub fn locate() -> Result<PathBuf> {
    println!("cargo::rerun-if-env-changed=MLX_PREFIX");
    if let Some(prefix) = env::var_os("MLX_PREFIX").map(PathBuf::from) {
        if !prefix.is_absolute() || !prefix.join("include/mlx/mlx.h").is_file() {
            let prefix = prefix.display();
            return Err(format!(
                "MLX_PREFIX is {prefix}, but must be an absolute path that holds include/mlx/mlx.h"
            )
            .into());
        }
        println!("cargo::metadata=build=MLX_PREFIX");
        return Ok(prefix);
    }
    let wheel = wheel_for_target()?;
    let name = format!("{}-{VERSION}-{}", wheel.package, wheel.platform);
    println!("cargo::metadata=build={name}");
    // Not under target/, which an installed binary outlives.
    let home = dirs::data_local_dir()
        .ok_or("there is no home folder to keep MLX in: set HOME, or MLX_PREFIX")?
        .join("mlxcel");
    let folder = home.join(name);
    if !folder.is_dir() {
        unpack(&wheel, &home, &folder)?;
    }
    Ok(folder.join("mlx"))
}

fn wheel_for_target() -> Result<Wheel> {
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    match (os.as_str(), arch.as_str()) {
        ("linux", "x86_64") => Ok(LINUX_X86),
        ("linux", "aarch64") => Ok(LINUX_ARM),
        ("macos", "aarch64") if host_macos_version() >= Some(26) => Ok(MACOS_26),
        ("macos", "aarch64") => Ok(MACOS_14),
        _ => {
            Err(format!("MLX is published for Apple Silicon and Linux, not for {os} on {arch}")
                .into())
        }
    }
}

fn host_macos_version() -> Option<u32> {
    let version = run(Command::new("sw_vers").arg("-productVersion")).ok()?;
    String::from_utf8(version).ok()?.split('.').next()?.trim().parse().ok()
}

fn unpack(wheel: &Wheel, home: &Path, folder: &Path) -> Result<()> {
    let pip = || {
        let mut command = Command::new("python3");
        command.args(["-m", "pip"]);
        command
    };
    run(pip().arg("--version")).map_err(|_| {
        "pip is needed to download MLX, but `python3 -m pip` does not run.\n\
         Install Python 3 with pip, or set MLX_PREFIX to an installed MLX."
    })?;
    let staging = fs::create_dir_all(home)
        .and_then(|()| tempfile::tempdir_in(home))
        .map_err(|error| format!("cannot write to {}: {error}", home.display()))?;
    let Wheel { package, platform, sha256 } = wheel;
    let requirements = staging.path().join("requirements.txt");
    fs::write(&requirements, format!("{package}=={VERSION} --hash=sha256:{sha256}\n"))?;
    // Naming the platform and a Python version lets an old Python, or another system, fetch it.
    run(pip()
        .args(["download", "--no-deps", "--only-binary=:all:", "--require-hashes"])
        .args(["--python-version", "3.12", "--platform", platform, "--requirement"])
        .arg(&requirements)
        .arg("--dest")
        .arg(staging.path()))
    .map_err(|error| format!("pip could not download {package} {VERSION}:\n{error}"))?;

    let archive = fs::read_dir(staging.path())?
        .filter_map(|entry| Some(entry.ok()?.path()))
        .find(|path| path.extension().is_some_and(|extension| extension == "whl"))
        .ok_or("pip downloaded no wheel")?;
    let unpacked = staging.path().join("unpacked");
    run(Command::new("python3").args(["-m", "zipfile", "-e"]).arg(archive).arg(&unpacked))?;
    // The rename publishes a whole folder or none. Losing the race to another build is fine.
    match fs::rename(unpacked, folder) {
        Err(error) if !folder.is_dir() => Err(error.into()),
        _ => Ok(()),
    }
}
