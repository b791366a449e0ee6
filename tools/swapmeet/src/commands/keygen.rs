//! `swapmeet keygen`: makes a pool's key file, and takes the three steps that change its key.

use std::path::PathBuf;

use swapmeet_cli::{key_file, key_watch};
use swapmeet_protocol::{Key, Keyring};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The key file. Copy it to every donor and borrower
    file: PathBuf,

    /// Step 1: add a new key. Both are accepted, and the old one stays in use
    #[arg(long, group = "step")]
    add: bool,

    /// Step 2: use the newest key
    #[arg(long, group = "step")]
    promote: bool,

    /// Step 3: drop every key but the one in use. Before step 2, this undoes step 1
    #[arg(long, group = "step")]
    retire: bool,
}

pub(crate) fn run(&Args { ref file, add, promote, retire }: &Args) -> anyhow::Result<()> {
    let step: fn(Keyring) -> Option<Keyring> = match (add, promote, retire) {
        (true, _, _) => |keys| keys.with_added(Key::random()),
        (_, true, _) => |keys| Some(keys.promoted()),
        (_, _, true) => |keys| Some(keys.retired()),
        _ => return Ok(key_file::create(file)?),
    };
    let [old, new] = key_file::update(file, step)?;
    let keys = key_watch::describe(&new.fingerprints());
    let copy = "Copy the file to every donor and borrower";
    if add && old.iter().count() > 1 {
        log::warn!("a rotation was already under way. --promote will now use this further key");
    }
    let dropped = old.iter().skip(1).map(|it| it.fingerprint().to_string());
    let dropped = Vec::from_iter(dropped).join(", ");
    swapmeet_cli::print(&if new == old {
        format!("Nothing has changed: {keys}.")
    } else if retire && old.newest() != old.in_use() {
        format!("The newest key was never promoted. Now {keys}, without {dropped}. {copy}.")
    } else if retire {
        format!("Now {keys}, without {dropped}. {copy}.")
    } else {
        format!("Now {keys}. {copy}, and ask `swapmeet doctor` when the next step is safe.")
    })
}
