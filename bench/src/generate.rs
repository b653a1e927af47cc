//! `adverb generate`, which the Makefile calls.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

/// Write shell completions and manual pages, laid out as under /usr/share
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn write(args: &Args, whole: &Command) -> Result<()> {
    // Completion scripts would offer hidden subcommands too.
    let shown = whole.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command = Command::new("adverb").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    command = command.about(whole.get_about().cloned().unwrap_or_default()).subcommand_required(true);

    let folder = |name: &str| {
        let path = args.folder.join(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display())).map(|()| path)
    };
    let scripts = [
        (Shell::Bash, "bash-completion/completions", "adverb"),
        (Shell::Zsh, "zsh/site-functions", "_adverb"),
        (Shell::Fish, "fish/vendor_completions.d", "adverb.fish"),
    ];
    for (shell, place, name) in scripts {
        let (path, mut script) = (folder(place)?.join(name), Vec::new());
        clap_complete::generate(shell, &mut command.clone(), "adverb", &mut script);
        fs::write(&path, script).with_context(|| format!("cannot write {}", path.display()))?;
    }
    clap_mangen::generate_to(command, folder("man/man1")?).context("cannot write the manual pages")
}
