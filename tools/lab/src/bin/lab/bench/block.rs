//! The rows of direct I/O on each block device.

use anyhow::Result;
use serde::Deserialize;
use swapmeet_lab::{MIB, PAGE, wait_until};

use super::comparison::Device;
use super::loads::{COLUMNS, Load, Run, VOLUME_MIB};
use super::machine::{CPU_LINE, Network, busy_seconds};
use super::profile;
use super::report::Table;
use super::testbed::Testbed;

/// Reads keep to this much of a device. The rest is written just before them, since the pages that
/// a packed volume got last may still be in its stage, where reading them needs no donor.
const READ_MIB: u64 = VOLUME_MIB * 3 / 4;

/// What `lab-guest load` prints.
#[derive(Deserialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) run: Run,
    untimed_requests: f64,
    /// The borrower's CPU times from `/proc/stat`, when the clock started and when it stopped.
    cpu_lines: [String; 2],
}

/// Measures `loads`, and adds them to `table`.
pub(super) fn compare(testbed: &Testbed, loads: &[&Load], table: &mut Table) -> Result<()> {
    // Fill each device, since swapmeet and zram answer for an unwritten page with no work.
    eprintln!("Filling the devices.");
    testbed.options.devices().into_iter().try_for_each(|it| fill(testbed, it, 0))?;
    let has_packed = testbed.volume(Device::Packed).is_some();
    if has_packed && loads.iter().any(|it| !it.is_read) {
        age_packed(testbed)?;
    }
    for load in loads {
        if has_packed && load.is_read {
            fill(testbed, Device::Packed, READ_MIB)?;
        }
        compare_load(testbed, load, table)?;
        for volume in testbed.volumes.iter().filter(|_| testbed.options.profile) {
            let command = command(testbed, testbed.path(volume.layout)?, load);
            let report = testbed.borrower.run(&profile::script(&command))?;
            profile::add(table, format!("{}, {}", load.name, volume.layout.name()), &report)?;
            testbed.settle(volume.layout)?;
        }
    }
    if let Some(packed) = testbed.volume(Device::Packed) {
        let status = packed.cluster.status(packed.layout.name())?;
        let stripe = status.stripe.unwrap_or_default();
        let cost = status.held_bytes as f64 / status.written_bytes as f64;
        table.add(format!("The packed cost, with stripes of {stripe}"), cost, "bytes a byte");
    }
    Ok(())
}

/// Runs `load` on the block device `path`, with further `flags` for `lab-guest load`.
pub(super) fn run(testbed: &Testbed, path: &str, load: &Load, flags: &str) -> Result<Report> {
    testbed.borrower.json(&format!("{} {flags}", command(testbed, path, load)))
}

fn command(testbed: &Testbed, path: &str, load: &Load) -> String {
    let Load { request_pages, depth, .. } = load;
    let (read, span_mib) = if load.is_read { ("--read", READ_MIB) } else { ("", VOLUME_MIB) };
    format!(
        "lab-guest load {path} heap {read} --span-mib {span_mib} --request-pages {request_pages} \
         --depth {depth} --seconds {}",
        testbed.options.seconds
    )
}

/// Writes `device` in order, from `start_mib` to its end.
fn fill(testbed: &Testbed, device: Device, start_mib: u64) -> Result<()> {
    let (path, mib) = (testbed.path(device)?, VOLUME_MIB - start_mib);
    testbed.borrower.run(&format!(
        "lab-guest load {path} heap --sequential --start-mib {start_mib} --span-mib {mib} \
         --mib {mib} --request-pages 32 --depth 4"
    ))?;
    testbed.settle(device)
}

/// Overwrites the packed volume at random until its cleaner has run. A new volume has free room,
/// and is faster than it can stay.
fn age_packed(testbed: &Testbed) -> Result<()> {
    let path = testbed.path(Device::Packed)?;
    wait_until("the cleaner starts", || {
        testbed.borrower.run(&format!(
            "lab-guest load {path} heap --span-mib {VOLUME_MIB} --mib {} --depth 32",
            VOLUME_MIB / 2
        ))?;
        Ok(testbed.cleaned_bytes()? > 0)
    })?;
    testbed.settle(Device::Packed)
}

fn compare_load(testbed: &Testbed, load: &Load, table: &mut Table) -> Result<()> {
    // For each turn of packed writes: the bytes that the load and the cleaner wrote.
    let mut packed_turns = Vec::new();
    let row = testbed.compare(load.name, &COLUMNS, |device| {
        if device != Device::Packed || load.is_read {
            return Ok(take_turn(testbed, device, load, "")?.0);
        }
        // The warm-up fills the stage, so the timed writes go only as fast as the stage empties. It
        // also uses up the room that the cleaner has made since the last turn.
        let (mib, before) = (testbed.options.write_mib, testbed.cleaned_bytes()?);
        let flags = format!("--mib {mib} --warm-up-mib {}", mib / 2);
        let (figures, requests) = take_turn(testbed, device, load, &flags)?;
        let bytes = requests * f64::from(load.request_pages) * PAGE as f64;
        packed_turns.push([bytes, (testbed.cleaned_bytes()? - before) as f64]);
        testbed.settle(device)?;
        Ok(figures)
    })?;
    if testbed.network == Network::Rdma {
        table.judge(&row, Device::Mirrored, 0, load.goals.rdma_mirrored);
        table.judge(&row, Device::Packed, 0, load.goals.rdma_packed);
    }
    table.rows.push(row);

    let Some(packed) = testbed.volume(Device::Packed).filter(|_| !load.is_read) else {
        return Ok(());
    };
    let status = packed.cluster.status(packed.layout.name())?;
    let share = status.compressed_bytes as f64 / status.written_bytes as f64;
    let [written, cleaned] = [0, 1].map(|it| packed_turns.iter().map(|turn| turn[it]).sum::<f64>());
    let name = format!("{}, packed: the cleaner wrote", load.name);
    table.add(name, cleaned / (share * written), "times what the load did");
    // A turn in which the cleaner never ran was too short to show the sustained speed.
    let least = packed_turns.iter().map(|turn| turn[1]).fold(f64::INFINITY, f64::min);
    let name = format!("{}, packed: the least cleaned in any round", load.name);
    table.at_least(name, least / MIB as f64, 1.0, "MiB");
    Ok(())
}

/// Runs `load` once. Returns its figures, and the number of its requests with the warm-up's.
fn take_turn(
    testbed: &Testbed,
    device: Device,
    load: &Load,
    flags: &str,
) -> Result<([f64; 5], f64)> {
    let donors_seconds = || -> Result<f64> {
        testbed.donors.iter().map(|donor| Ok(busy_seconds(&donor.run(CPU_LINE)?))).sum()
    };
    let before = donors_seconds()?;
    let Report { run, untimed_requests, cpu_lines } =
        run(testbed, testbed.path(device)?, load, flags)?;
    // The donors' time includes the warm-up, so only the timed requests' share of it counts.
    let requests = run.requests + untimed_requests;
    let donors = (donors_seconds()? - before) * run.requests / requests;
    let borrower = busy_seconds(&cpu_lines[1]) - busy_seconds(&cpu_lines[0]);
    Ok((run.figures([borrower, donors]), requests))
}
