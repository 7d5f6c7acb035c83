//! Finds MLX, or unpacks Apple's wheel into the user's data folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;
use std::{env, fs};

use crate::wheel::{VERSION, Wheel};
use crate::{Result, run};

/// Cargo watches this file, to build again if MLX is replaced or deleted.
const VERSION_HEADER: &str = "include/mlx/version.h";

/// The folder that holds MLX's `include` and `lib`.
pub fn locate() -> Result<PathBuf> {
    let prefix = find_or_unpack()?;
    println!("cargo::rerun-if-changed={}", prefix.join(VERSION_HEADER).display());
    Ok(prefix)
}

fn find_or_unpack() -> Result<PathBuf> {
    println!("cargo::rerun-if-env-changed=MLX_PREFIX");
    if let Some(prefix) = env::var_os("MLX_PREFIX").map(PathBuf::from) {
        check_prefix(&prefix)?;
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

/// The wrapper compiles against one version only, and a compiler's complaint would not say so.
fn check_prefix(prefix: &Path) -> Result<()> {
    let name = prefix.display();
    let header = match fs::read_to_string(prefix.join(VERSION_HEADER)) {
        Ok(header) if prefix.is_absolute() => header,
        _ => {
            return Err(format!(
                "MLX_PREFIX is {name}, but must be an absolute path that holds {VERSION_HEADER}"
            )
            .into());
        }
    };
    let number = |part| {
        let definition = format!("#define MLX_VERSION_{part} ");
        header.lines().find_map(|line| line.strip_prefix(&definition)).unwrap_or("?").trim()
    };
    let version = ["MAJOR", "MINOR", "PATCH"].map(number).join(".");
    if version != VERSION {
        return Err(format!("MLX_PREFIX holds MLX {version}, but must hold {VERSION}").into());
    }
    Ok(())
}

fn wheel_for_target() -> Result<Wheel> {
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let macos = run(Command::new("sw_vers").arg("-productVersion")).ok();
    let macos = macos.and_then(|version| String::from_utf8(version).ok());
    Wheel::choose(&os, &arch, macos.as_deref()).ok_or_else(|| {
        format!("MLX is published for Apple Silicon and Linux, not for {os} on {arch}").into()
    })
}

fn unpack(wheel: &Wheel, home: &Path, folder: &Path) -> Result<()> {
    let pip = || {
        let mut command = Command::new("python3");
        command.args(["-m", "pip"]);
        // Nothing is installed, so the user's rule against global installs has nothing to guard.
        command.envs([("PIP_REQUIRE_VIRTUALENV", "false"), ("PIP_REQUIRE_VENV", "false")]);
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
    // Cargo takes a file that is newer than the start of this script for a change.
    fs::File::open(unpacked.join("mlx").join(VERSION_HEADER))?.set_modified(UNIX_EPOCH)?;
    // The rename publishes a whole folder or none. Losing the race to another build is fine.
    match fs::rename(unpacked, folder) {
        Err(error) if !folder.is_dir() => Err(error.into()),
        _ => Ok(()),
    }
}
