//! Completes a command line from the configuration file.
//!
//! Each key in the file is the name of a flag. A key applies only if the user gave neither that
//! flag nor its environment variable. Settings become extra arguments, so clap parses them as it
//! does any flag.

mod file;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Parser, value_parser};

use self::file::{ConfigError, File, Setting};

const DEFAULT_PATH: &str = "/etc/swapmeet/config.toml";

/// The keys that only one layout has, each with that layout.
const LAYOUT_KEYS: [(&str, &str); 2] = [("compress", "packed"), ("slab-size", "mirrored")];

/// The clap command of `P`, with the `--config` flag added.
pub fn command<P: Parser>() -> Command {
    let help = format!("Defaults for the flags [default: {DEFAULT_PATH} if it exists]");
    let flag = Arg::new("config").long("config").value_name("FILE").env("SWAPMEET_CONFIG");
    let program =
        P::command().arg(flag.value_parser(value_parser!(PathBuf)).help(help).global(true));
    ignore_empty_variables(program).mut_subcommands(ignore_empty_variables)
}

/// This process's arguments, plus the flags that the configuration file adds. A bad file ends the
/// process, except that a command which only asks this host's daemons just warns about a file that
/// it cannot read or parse.
pub fn arguments<P: Parser>() -> Vec<OsString> {
    complete(command::<P>(), std::env::args_os().collect()).unwrap_or_else(|error| {
        clap::Error::raw(ErrorKind::InvalidValue, format!("{error}\n")).exit()
    })
}

/// Parses `arguments`. On `--help` or a usage error, prints the message and ends the process.
pub fn parse<P: Parser>(arguments: &[OsString]) -> P {
    let matches = command::<P>().try_get_matches_from(arguments).unwrap_or_else(|error| {
        if error.kind() != ErrorKind::MissingSubcommand {
            error.exit();
        }
        // Print the help instead of clap's message, which would list the hidden subcommands too.
        let _ = write!(io::stderr(), "{}", command::<P>().render_help());
        process::exit(error.exit_code())
    });
    P::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// The keys of the table that `command` reads, for a test to compare with its flags.
pub fn keys_of(command: &str) -> &'static [&'static str] {
    file::keys_of(table_of(command))
}

/// Treats a flag's environment variable as unset if it is empty, because configuration templates
/// for a fleet often leave variables empty.
fn ignore_empty_variables(command: Command) -> Command {
    command.mut_args(|flag| match flag.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => flag.env(None),
        _ => flag,
    })
}

/// Adds the configuration file's settings to `arguments`. Arguments that do not parse are returned
/// unchanged, for clap to report later.
fn complete(program: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>, ConfigError> {
    let relax = |command: Command| command.mut_args(|flag| flag.required(false));
    let Ok(all) = relax(program.clone()).mut_subcommands(relax).try_get_matches_from(&arguments)
    else {
        return Ok(arguments);
    };
    let sub = all.subcommand().and_then(|(name, it)| Some((program.find_subcommand(name)?, it)));
    let (command, given) = sub.unwrap_or((&program, &all));
    let flag = |key: &str| command.get_arguments().find(|flag| flag.get_long() == Some(key));
    let path = match given.get_one::<PathBuf>("config") {
        _ if !file::COMMON.iter().any(|key| flag(key).is_some()) => return Ok(arguments),
        Some(path) => path,
        None if Path::new(DEFAULT_PATH).exists() => Path::new(DEFAULT_PATH),
        None => return Ok(arguments),
    };
    let file = match File::read(path) {
        // A command without `--join` or `--metrics` only asks this host's daemons. Such commands
        // are needed most when something is wrong, so a bad file must not stop them.
        Err(error) if flag("join").or(flag("metrics")).is_none() => {
            let _ = writeln!(io::stderr(), "warning: going on without the configuration: {error}");
            return Ok(arguments);
        }
        file => file?,
    };
    let is_given = |flag: &Arg| {
        given.value_source(flag.get_id().as_str()).is_some_and(|it| it != ValueSource::DefaultValue)
    };
    let is_unset = |flag: &Arg| {
        !is_given(flag) && !command.get_arg_conflicts_with(flag).into_iter().any(is_given)
    };
    let settings = file.settings(table_of(command.get_name()), raw_value(given, "name"));
    let mut settings = Vec::from_iter(settings.filter_map(|setting| {
        Some((flag(&setting.key).filter(|it| is_unset(it) && !setting.value.is_empty())?, setting))
    }));
    // The layout goes first, so that a misspelled layout is reported before what follows from it.
    settings.sort_by_key(|(_, setting)| setting.key != "layout");
    let set_layout = settings.first().map(|it| it.1).filter(|setting| setting.key == "layout");
    let layout = set_layout.map(|setting| &*setting.value).or(raw_value(given, "layout"));
    let is_layout_given = flag("layout").is_some_and(|flag| !is_unset(flag));
    let end = arguments.iter().position(|it| it == "--").unwrap_or(arguments.len());
    for (flag, setting) in settings {
        let argument = match layout.and_then(|layout| layout_mismatch(setting, layout)) {
            // A key at the top of the file is for the volumes that can use it. And `--layout`
            // overrides the table's layout together with the keys that belong to that.
            Some(_) if setting.is_shared || is_layout_given => continue,
            Some(problem) => Err(problem),
            None if file::SWITCHES.contains(&&*setting.key) => match &*setting.value {
                "true" => Ok(format!("--{}", setting.key).into()),
                _ => continue,
            },
            None => to_argument(flag, setting),
        };
        arguments.insert(end, argument.map_err(|problem| file.error(setting.line, problem))?);
    }
    Ok(arguments)
}

/// A message that says why `setting` is of no use to a volume of `layout`. `None` if it is of use.
fn layout_mismatch(Setting { key, .. }: &Setting, layout: &str) -> Option<String> {
    let (_, needed) = LAYOUT_KEYS.iter().find(|it| it.0 == key && it.1 != layout)?;
    Some(format!("a {layout} volume has no {key}. Remove it, or write layout = \"{needed}\""))
}

fn table_of(command: &str) -> &str {
    match command {
        "attach" | "create" | "import" => "volume",
        "doctor" => "offload",
        other => other,
    }
}

/// The value of the argument `id` as it was typed, or else its default.
fn raw_value<'a>(given: &'a ArgMatches, id: &str) -> Option<&'a str> {
    given.try_get_raw(id).ok()??.next()?.to_str()
}

/// Turns a setting into `--key=value`, or returns a message if `flag` rejects the value.
fn to_argument(flag: &Arg, Setting { key, value, .. }: &Setting) -> Result<OsString, String> {
    let argument = OsString::from(format!("--{key}={value}"));
    let alone = Command::new("").no_binary_name(true).arg(flag.clone());
    let Err(error) = alone.try_get_matches_from([&argument]) else { return Ok(argument) };
    let choices =
        Vec::from_iter(flag.get_possible_values().iter().map(|it| it.get_name().to_owned()));
    let remedy = match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None if choices.is_empty() => "give it a value".to_owned(),
        None => format!("choose from {}", choices.join(", ")),
    };
    Err(format!("{key} cannot be {value:?}: {remedy}"))
}
