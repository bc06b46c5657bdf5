//! The command: it runs a range of seeds, each in a child process.

use std::io::{Read, Write, stdout};
use std::path::Path;
use std::process::ExitCode;

use clap::{Parser, value_parser};

use crate::director::{Outcome, simulate};

/// Runs the daemon, the engine and pretend processes under seeded schedules.
#[derive(Parser)]
#[command(bin_name = "scripts/test simulation")]
struct Options {
    /// How many seeds to run
    #[arg(long, default_value_t = 4000, value_parser = value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Stop after so many have failed
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    failures: u64,
    /// Run one seed, and print its plan and its events
    #[arg(long, conflicts_with = "seeds")]
    trace: bool,
}

/// Each so many seeds, one is run again, and must take the same course.
const REPEAT_PERIOD: u64 = 50;
/// For a loop that takes no step, and that the scheduler therefore cannot end.
const LONGEST_RUN_SECONDS: u32 = 120;

/// The figures of a seed, which a child hands to its parent.
type Figures = [u64; 6];
const NAMES: [&str; 6] =
    ["requests", "steps", "switches", "stops", "kills", "seeds with packet loss"];

fn figures_of(Outcome { effort, requests, has_loss }: Outcome) -> Figures {
    [requests, effort.steps, effort.switches, effort.stops, effort.kills, has_loss.into()]
}

/// Runs a seed in a child. An error is the child's complaint.
fn run(seed: u64, directory: &Path, is_traced: bool) -> Result<Figures, String> {
    let home = tempfile::tempdir_in(directory).unwrap();
    let (mut reader, writer) = std::io::pipe().unwrap();
    // SAFETY: this process has one thread, and the child leaves by `_exit`.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    if child == 0 {
        let complaints = writer.try_clone().unwrap();
        std::panic::set_hook(Box::new(move |panic| {
            let _ = write!(&complaints, "{}", panic.to_string().replace('\n', " "));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(1) }
        }));
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(LONGEST_RUN_SECONDS) };
        for figure in figures_of(simulate(seed, home.path(), is_traced)) {
            write!(&writer, "{figure} ").unwrap();
        }
        // SAFETY: it ends the process.
        unsafe { libc::_exit(0) }
    }
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    let pid = rustix::process::Pid::from_raw(child);
    let (_, status) =
        rustix::process::waitpid(pid, rustix::process::WaitOptions::empty()).unwrap().unwrap();
    if let Some(signal) = status.terminating_signal() {
        return Err(format!("ended by signal {signal}"));
    }
    let figures: Vec<u64> = text.split_whitespace().map_while(|word| word.parse().ok()).collect();
    figures.try_into().map_err(|_| text)
}

pub fn main() -> ExitCode {
    let Options { seeds, from, failures: most_failures, trace: is_traced } = Options::parse();
    let count = if is_traced { 1 } else { seeds };
    // Each daemon writes a tree for /sys, which on a disk takes longer than all the rest.
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut totals = Figures::default();
    let mut failures = 0;
    for seed in (0..count).map(|step| from.wrapping_add(step)) {
        let mut outcome = run(seed, directory.path(), is_traced);
        if seed % REPEAT_PERIOD == 0 && !is_traced && outcome != run(seed, directory.path(), false)
        {
            outcome = Err("it takes another course when it is run again".into());
        }
        match outcome {
            Ok(figures) => {
                for (total, figure) in totals.iter_mut().zip(figures) {
                    *total += figure;
                }
            }
            Err(complaint) => {
                let _ = writeln!(stdout(), "seed {seed}: {complaint}");
                failures += 1;
            }
        }
        if failures == most_failures {
            break;
        }
    }
    if failures > 0 {
        eprintln!("To see one: scripts/test simulation --from SEED --trace");
        return ExitCode::FAILURE;
    }
    let totals: Vec<_> =
        totals.iter().zip(NAMES).map(|(total, name)| format!("{total} {name}")).collect();
    let _ = writeln!(stdout(), "{count} seeds pass: {}", totals.join(", "));
    ExitCode::SUCCESS
}
