//! A progress bar on a terminal, and elsewhere one line for each repeat.

use std::io::IsTerminal;

use super::trial::Trial;

const WIDTH: usize = 30;
/// Returns to the start of the line and erases it.
const ERASE: &str = "\r\x1b[K";

pub struct Progress {
    repeats: u32,
    trials: usize,
    on_terminal: bool,
    announced: Option<u32>,
}

impl Progress {
    pub fn new(repeats: u32, trials: usize) -> Self {
        Self { repeats, trials, on_terminal: std::io::stderr().is_terminal(), announced: None }
    }

    /// The trial at `index` is about to run.
    pub fn show(&mut self, repeat: u32, index: usize, trial: &Trial) {
        if self.on_terminal {
            let percent =
                100 * (repeat as usize * self.trials + index) / (self.repeats as usize * self.trials);
            let bar = "█".repeat(percent * WIDTH / 100);
            eprint!("{ERASE}{bar:░<WIDTH$} {percent:2}% {}, {}", trial.name(), trial.work());
        } else if self.announced.replace(repeat) != Some(repeat) {
            eprintln!("Repeat {} of {}", repeat + 1, self.repeats);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal {
            eprint!("{ERASE}");
        }
    }
}
