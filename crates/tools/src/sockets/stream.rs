//! `stream`: bulk data in one direction, as nttcp measures it.

use anyhow::{Context, Result, ensure};

use super::link::{Link, Tally};
use super::random::{Random, check};

const WARM_UP: usize = 8 << 20;

/// Keeps the warm-up short when the timed writes are tiny.
const SMALLEST_WARM_UP_WRITE: usize = 1024;

/// Runs the sending end of `stream`.
pub fn send(link: &mut Link, size: u32, writes: u64) -> Result<Tally> {
    let data = Random(0).bytes(size as usize);
    send_warm_up(link, data.len()).context("warm-up")?;

    link.start();
    for _ in 0..writes {
        link.write_all(&data)?;
    }
    // The time runs until the receiver has everything.
    link.close_second()?;
    link.stop()
}

/// Runs the receiving end of `stream`.
pub fn receive(link: &mut Link, size: u32, writes: u64) -> Result<Tally> {
    // Not zeros, so that its pages exist before the timed part.
    let mut buffer = vec![1; size as usize];
    receive_warm_up(link).context("warm-up")?;
    link.write_all(&[0])?;

    link.start();
    let expected = u64::from(size) * writes;
    let mut received = 0;
    while received < expected {
        let count = link.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        received += count as u64;
    }
    let tally = link.stop()?;
    ensure!(received == expected, "received {received} bytes instead of {expected}");
    link.close_first()?;
    Ok(tally)
}

pub(super) fn send_warm_up(link: &mut Link, size: usize) -> Result<()> {
    for piece in Random(0).bytes(WARM_UP).chunks(size.max(SMALLEST_WARM_UP_WRITE)) {
        link.write_all(piece)?;
    }
    link.read_more(&mut [0]).map(drop)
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
