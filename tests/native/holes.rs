//! Every layout reports its holes over NBD, and the usual clients keep them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use swapmeet_lab::MIB;
use swapmeet_lab::local::LocalPool;

use crate::pool;

/// The offset and the length of each extent of data that `nbdinfo --map` shows, in MiB.
fn data_mib(pool: &LocalPool, uri: &str) -> Result<Vec<[u64; 2]>> {
    let map = pool.script(&format!("nbdinfo --map --json '{uri}'"))?;
    let extents: Vec<serde_json::Value> = serde_json::from_str(&map)?;
    let data = extents.iter().filter(|extent| extent["type"] == 0);
    let mib = |bytes: &serde_json::Value| bytes.as_u64().expect("it is a number") / MIB;
    Ok(data.map(|it| [mib(&it["offset"]), mib(&it["length"])]).collect())
}

#[test]
fn holes_stay_holes_on_the_way_in_and_out_of_every_layout() -> Result<()> {
    let pool = pool(&[512; 3])?;
    pool.run("create db --size 256M")?;
    pool.make_origin("slow", 256 * MIB)?;
    let daemons = [
        pool.attach("db", "")?,
        pool.scratch("tmp", "--size 16M --max 256M")?,
        pool.cache("slow", "--max 16M")?,
    ];
    pool.script(
        "truncate -s 256M image
         for mib in 31 32 200; do
             head -c 1M /dev/urandom | dd of=image bs=1M seek=$mib conv=notrunc iflag=fullblock
         done",
    )?;
    let allocated_mib =
        |file| Ok::<_, anyhow::Error>(fs::metadata(pool.path(file))?.blocks() * 512 / MIB);
    for (daemon, name) in daemons.iter().zip(["db", "tmp", "slow"]) {
        let uri = &daemon.line;
        assert_eq!(data_mib(&pool, uri)?, [[0; 2]; 0], "{name}");
        pool.script(&format!("nbdcopy image '{uri}'"))?;
        assert_eq!(data_mib(&pool, uri)?, [[31, 2], [200, 1]], "{name}");

        pool.script(&format!(
            "rm -f copy; nbdcopy '{uri}' copy; cmp image copy
             qemu-img convert -f raw -O raw '{uri}' converted; cmp image converted"
        ))?;
        let status: serde_json::Value =
            serde_json::from_str(&pool.run(&format!("status {name} --json"))?)?;
        assert_eq!(
            (&status["reads"]["bytes"], allocated_mib("copy")?),
            (&(6 * MIB).into(), 3),
            "{name}"
        );
        assert_eq!(status["queue_allocations"], 0);

        pool.script(&format!("qemu-io -f raw -d unmap '{uri}' -c 'discard 32M 1M'"))?;
        assert_eq!(data_mib(&pool, uri)?, [[31, 1], [200, 1]], "{name}");
    }
    assert_eq!(allocated_mib("slow.origin")?, 2);
    // Without `-u`, QEMU asks that the zeros keep their room.
    pool.script(&format!("qemu-io -f raw '{}' -c 'write -z 0 4M'", daemons[2].line))?;
    assert_eq!(allocated_mib("slow.origin")?, 6);
    Ok(())
}
