//! Writes a program's man pages and shell completions, for its package.

use std::path::Path;
use std::{fs, io};

use clap::Command;
use clap_complete::Shell;

/// Each shell, with its script's directory and file name. `{}` stands for the program's name.
const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "{}"),
    (Shell::Fish, "fish/vendor_completions.d", "{}.fish"),
    (Shell::Zsh, "zsh/vendor-completions", "_{}"),
];

/// Writes `program`'s man pages and shell completions under `share`, laid out as in `/usr/share`.
pub fn write(program: &Command, share: &Path) -> io::Result<()> {
    let pages = share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(program.clone(), pages)?;
    COMPLETIONS.into_iter().try_for_each(|(shell, directory, name)| {
        fs::create_dir_all(share.join(directory))?;
        let path = share.join(directory).join(name.replace("{}", program.get_name()));
        fs::write(path, completions(program, shell))
    })
}

/// The script that completes `program`'s command line in `shell`.
pub fn completions(program: &Command, shell: Shell) -> String {
    // Copy the command without its hidden subcommands, which `clap_complete` would offer too.
    let visible = program.get_subcommands().filter(|it| !it.is_hide_set());
    let mut shown = Command::new("").version("").args(program.get_arguments()).subcommands(visible);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, program.get_name(), &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
