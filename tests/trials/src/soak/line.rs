//! The pipes between the soak and its peer process.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Whatever takes longer is a hang.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Carries JSON values, one to a line. Both ends know which type comes next.
pub struct Line {
    output: Box<dyn Write>,
    input: Receiver<String>,
}

impl Line {
    pub fn new(input: impl Read + Send + 'static, output: impl Write + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(input).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { output: Box::new(output), input: receiver }
    }

    pub fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value)? + "\n";
        self.output.write_all(text.as_bytes()).context("the other process has exited")
    }

    /// `None` once the other process has closed the line.
    pub fn next<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.input.recv().ok().map(|line| serde_json::from_str(&line)).transpose()?)
    }

    pub fn try_receive<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        match self.input.try_recv() {
            Ok(line) => Ok(Some(serde_json::from_str(&line)?)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => bail!("the other process has exited"),
        }
    }

    /// Sends a value, and waits for the other process's.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T> {
        self.send(value)?;
        let line = self.input.recv_timeout(PATIENCE).context("the other process hangs or has exited")?;
        Ok(serde_json::from_str(&line)?)
    }
}
