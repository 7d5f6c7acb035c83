//! Ends a child process when this one ends, even by SIGKILL.

use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};

use anyhow::{Context, Result};

/// Waits for the end of its input. Then it asks the process to stop, and allows it 30 seconds.
const SCRIPT: &str = r#"
read -r _
PATH=$PATH:/usr/bin:/bin
kill "$1" || exit
seconds=0
while [ $((seconds += 1)) -le 30 ]; do
    sleep 1
    kill -0 "$1" || exit
done
kill -9 "$1"
"#;

/// A shell that watches a pipe from this process. Drop it once the child has been waited for, since
/// another process may get the child's id.
pub struct Leash(Child);

impl Leash {
    /// Closing the pipe that is returned ends `child`.
    pub fn attach(child: &mut Child) -> Result<(Self, Option<ChildStdin>)> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "sh", &child.id().to_string()]);
        // In a group of its own, it gets no signal from the terminal.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut shell =
            shell.spawn().inspect_err(|_| _ = child.kill()).context("cannot run /bin/sh")?;
        let pipe = shell.stdin.take();
        Ok((Self(shell), pipe))
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
