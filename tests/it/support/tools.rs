//! Programs that are not Rust, installed on first use by `tests/install`.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

/// A path in this checkout.
pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The interpreter of a virtual environment that holds `tests/requirements.txt`.
pub fn python() -> Command {
    let mut python = program("python", "python");
    python.env("PYTHONUNBUFFERED", "1").env("PYTHONDONTWRITEBYTECODE", "1");
    python
}

/// `promtool`, or a program listed in `tests/tools.txt`.
pub fn tool(name: &str) -> Command {
    program(name, name)
}

/// Runs a command to its end and returns its standard output. Fails the test if the command fails.
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot run {:?}; is it installed? {error}", command.get_program())
    });
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Runs blocking work, such as [`stdout_of`], without holding up the test's runtime.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

fn program(package: &str, name: &str) -> Command {
    let bin = installed(package).join("bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([bin.clone()].into_iter().chain(env::split_paths(&path)));
    let mut command = Command::new(bin.join(name));
    command.env("PATH", path.unwrap());
    command
}

pub fn installed(name: &str) -> PathBuf {
    stdout_of(Command::new(in_checkout("tests/install")).arg(name)).trim_end().into()
}

/// The folder that all checkouts share, as in `tests/install`.
pub(super) fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .filter(|folder| !folder.is_empty())
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from)
        .join("relay-bridge")
}

/// A file in the cache, to lock against other tests and other test processes.
pub(super) fn lock_file(name: &str) -> File {
    let path = cache().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    File::create(path).unwrap()
}

pub(super) fn try_lock(name: &str) -> Option<File> {
    Some(lock_file(name)).filter(|file| file.try_lock().is_ok())
}

/// A library for `LD_PRELOAD` that puts a process's clock this many seconds ahead.
pub async fn wrong_clock(offset: i64) -> tempfile::TempPath {
    let library = tempfile::NamedTempFile::with_suffix(".so").unwrap().into_temp_path();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", &format!("-DCLOCK_OFFSET={offset}"), "-o"]);
    compile.args([&*library, &in_checkout("tests/fixtures/wrong-clock.c")]);
    run_blocking(move || stdout_of(&mut compile)).await;
    library
}
