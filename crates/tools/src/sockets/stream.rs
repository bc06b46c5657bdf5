//! `stream`: bulk data in one direction, as nttcp measures it.

use anyhow::{Context, Result, ensure};

use super::link::{Link, Tally};
use super::random::{Random, check};

const WARM_UP: usize = 8 << 20;

/// Keeps the warm-up short when the timed writes are tiny.
const SMALLEST_WARM_UP_WRITE: usize = 1024;

/// Runs the sending end of `stream`.
pub fn send(link: &mut Link, size: u32, writes: u64) -> Result<Tally> {
    let size = size as usize;
    let data = Random(0).bytes(WARM_UP.max(size));
    let mut pieces = data[..WARM_UP].chunks(size.max(SMALLEST_WARM_UP_WRITE));
    pieces.try_for_each(|piece| link.write_all(piece)).context("warm-up")?;
    link.read_more(&mut [0]).context("warm-up")?;

    link.start();
    for _ in 0..writes {
        link.write_all(&data[..size])?;
    }
    // The time runs until the receiver has everything.
    link.close_output()?;
    link.expect_end()?;
    link.stop()
}

/// Runs the receiving end of `stream`.
pub fn receive(link: &mut Link, size: u32, writes: u64) -> Result<Tally> {
    // Not zeros, so that its pages exist before the timed part.
    let mut buffer = vec![1; size as usize];
    receive_warm_up(link).context("warm-up")?;
    link.write_all(&[0])?;

    link.start();
    while link.read(&mut buffer)? > 0 {}
    let tally = link.stop()?;
    let expected = u64::from(size) * writes;
    ensure!(tally.bytes == expected, "received {} bytes instead of {expected}", tally.bytes);
    link.close_output()?;
    Ok(tally)
}

fn receive_warm_up(link: &mut Link) -> Result<()> {
    let expected = Random(0).bytes(WARM_UP);
    let mut found = vec![0; WARM_UP];
    let mut have = 0;
    while have < WARM_UP {
        have += link.read_more(&mut found[have..])?;
    }
    check(&found, &expected)
}
