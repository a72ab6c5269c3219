//! One child process. Its standard input is a socket, on which each request and each reply is a length and then bytes. A reply's
//! last byte says whether the rest is a result or an error's text. What it prints goes to the log.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc;

use freshet_config::FunctionsSettings;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, kill_process_group, setrlimit, waitid,
};

/// The beginnings of the names of the variables that a child gets. The others may be secrets.
const INHERITED: [&str; 10] = [
    "PATH",
    "HOME",
    "LANG",
    "LC_",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "PYTHON",
    "PYENV_",
    "VIRTUAL_ENV",
    "SSL_CERT_",
];
const MAX_LINE_BYTES: u64 = 4 << 10;
const MAX_ERROR_CHARS: usize = 2000;

pub struct Process {
    child: Group,
    socket: UnixStream,
    is_sound: bool,
}

pub enum Outcome {
    Answered(Vec<u8>),
    Threw(String),
    Hung,
    Died {
        how: String,
        /// By another process, or by the system.
        is_killed: bool,
    },
}

/// A child that ends, with its own children, when this is dropped.
pub struct Group(Option<Child>);

impl Group {
    /// It ends with the thread that calls this, if not before.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        // SAFETY: between the fork and the exec it makes one system call, and neither allocates nor locks.
        unsafe {
            command.pre_exec(|| {
                Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };
        command.spawn().map(|it| Self(Some(it)))
    }

    /// Its number stays its own until it is waited for.
    fn is_running(&self) -> bool {
        let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        self.0
            .as_ref()
            .is_some_and(|it| matches!(waitid(WaitId::Pid(Pid::from_child(it)), look), Ok(None)))
    }

    /// One that is ending by itself keeps its own status.
    fn end(&mut self) -> Option<ExitStatus> {
        let mut child = self.0.take()?;
        _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        child.wait().ok()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end();
    }
}

/// Gives it only some of the environment, and a group of its own, which a terminal's Ctrl-C doesn't reach.
pub fn isolate(command: &mut Command, also: &[&str]) {
    let is_kept = |name: &str| INHERITED.iter().chain(also).any(|it| name.starts_with(it));
    let kept = std::env::vars_os().filter(|it| it.0.to_str().is_some_and(is_kept));
    command.env_clear().envs(kept).process_group(0);
}

impl Process {
    pub fn spawn(
        name: &str,
        mut command: Command,
        settings: &FunctionsSettings,
    ) -> io::Result<Self> {
        let ((socket, theirs), (output, printed)) = (UnixStream::pair()?, io::pipe()?);
        socket.set_read_timeout(Some(settings.timeout.0))?;
        socket.set_write_timeout(Some(settings.timeout.0))?;
        command.stdin(OwnedFd::from(theirs)).stdout(printed.try_clone()?).stderr(printed);
        let memory = Some(settings.max_memory.0);
        let confine = move || {
            // It fails if the limit is lower already.
            _ = setrlimit(Resource::Data, Rlimit { current: memory, maximum: memory });
            _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
            Ok(())
        };
        // SAFETY: between the fork and the exec it only makes system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(confine) };
        let ((sender, spawned), function) = (mpsc::channel(), name.to_owned());
        // The system ends a child with the thread that started it, so this one stays for as long as the child does.
        std::thread::Builder::new().name("function".into()).spawn(move || {
            _ = sender.send(Group::spawn(&mut command));
            drop(command);
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while (&mut output)
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .is_ok_and(|it| it > 0)
            {
                tracing::info!(function, "{}", String::from_utf8_lossy(&line).trim_end());
                line.clear();
            }
        })?;
        Ok(Self { child: spawned.recv().map_err(io::Error::other)??, socket, is_sound: true })
    }

    /// Whether it can take another request.
    pub fn is_sound(&self) -> bool {
        self.is_sound && self.child.is_running()
    }

    pub fn ask(&mut self, request: &[u8]) -> Outcome {
        let exchanged = self.exchange(request);
        self.is_sound = exchanged.is_ok();
        match exchanged {
            Ok(mut reply) => match reply.pop() {
                Some(0) => Outcome::Answered(reply),
                _ => Outcome::Threw(
                    String::from_utf8_lossy(&reply).chars().take(MAX_ERROR_CHARS).collect(),
                ),
            },
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                Outcome::Hung
            }
            Err(_) => {
                let status = self.child.end();
                let signal = status.as_ref().and_then(ExitStatusExt::signal);
                Outcome::Died {
                    how: status.map(|it| it.to_string()).unwrap_or_default(),
                    is_killed: [Signal::KILL, Signal::TERM]
                        .iter()
                        .any(|it| Some(it.as_raw()) == signal),
                }
            }
        }
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        self.socket.write_all(&[&(request.len() as u64).to_le_bytes(), request].concat())?;
        let mut length = [0; 8];
        self.socket.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let mut reply = Vec::with_capacity(length.min(64 << 20) as usize);
        match (&self.socket).take(length).read_to_end(&mut reply)? as u64 == length {
            true => Ok(reply),
            false => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}
