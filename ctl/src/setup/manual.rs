//! Completions and the man page, both made from the command line's own definition.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::config::defaults;
use crate::{Arguments, output};

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "shunt", &mut script);
    output::print_unescaped(&script)
}

pub fn page() -> Result<()> {
    let mut command = Arguments::command().disable_help_subcommand(true);
    command.build();
    let (man, mut page) = (Man::new(command.clone()).section("8"), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    writeln!(page, ".SH COMMANDS")?;
    describe(&command, &mut page)?;
    writeln!(page, ".SH FILES\n.TP\n{}\nThe configuration.", defaults::FILE)?;
    writeln!(page, ".TP\n/var/lib/shunt\nSerial numbers, identities and reservations.")?;
    writeln!(page, ".SH \"EXIT STATUS\"\n0 for success, 1 for a failure, and 2 for bad usage.")?;
    output::print_unescaped(&page)
}

/// A subsection for each command that has no commands of its own.
fn describe(command: &Command, page: &mut Vec<u8>) -> io::Result<()> {
    if command.has_subcommands() {
        return command.get_subcommands().try_for_each(|own| describe(own, page));
    }
    let (man, mut sections) = (Man::new(command.clone()), Vec::new());
    man.render_synopsis_section(&mut sections)?;
    man.render_description_section(&mut sections)?;
    man.render_options_section(&mut sections)?;
    writeln!(page, ".SS \"{}\"", command.get_bin_name().unwrap_or(command.get_name()))?;
    let sections = String::from_utf8_lossy(&sections);
    sections
        .lines()
        .try_for_each(|line| writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line }))
}
