//! Writes the man pages and shell completions. It is a crate of its own so that xtask need not compile the tracer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};
use rdmatrace::command::cli::Cli;

/// Where each shell looks, under a `share` folder.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/rdmatrace"),
    (Shell::Fish, "fish/vendor_completions.d/rdmatrace.fish"),
    (Shell::Zsh, "zsh/site-functions/_rdmatrace"),
];

/// Writes the man pages and shell completions. Standard input is the output of `rdmatrace-gen --help`.
#[derive(Parser)]
struct Arguments {
    /// The folder that will be /usr/share
    share: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { share } = Arguments::parse();
    for (shell, path) in COMPLETIONS {
        let (path, mut script) = (share.join(path), Vec::new());
        clap_complete::generate(shell, &mut Cli::command(), "rdmatrace", &mut script);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, script)?;
    }

    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(Cli::command(), &pages)?;

    // The tracer passes the generator's options on without knowing them, so that page is the generator's own help.
    let mut command = Cli::command();
    command.build();
    let generator = Man::new(command.find_subcommand("gen").expect("gen is a subcommand").clone());
    let mut page = File::create(pages.join(generator.get_filename()))?;
    generator.render_title(&mut page)?;
    generator.render_name_section(&mut page)?;
    let mut help = Roff::new();
    help.control("SH", ["DESCRIPTION"]).control("nf", []).text([roman(io::read_to_string(io::stdin())?)]);
    Ok(page.write_all(help.to_roff().as_bytes())?)
}
