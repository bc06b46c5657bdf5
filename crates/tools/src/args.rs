//! The command line, and the tests that it asks for.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;

use crate::plan::{MAX_SIZE, Operation, Plan, Test};
use crate::storm::Storm;
use crate::verbs::PortChoice;

const DEFAULT_DEPTH: u32 = 100;
const DEFAULT_QPS: u32 = 16;
const DEFAULT_STORM: Storm = Storm { connections: 1000, messages: 10, size: 100 };

/// The arguments of `softib bench`.
#[derive(clap::Args, Debug)]
pub struct BenchArgs {
    /// The test to run
    #[arg(value_enum, default_value_t = Choice::All)]
    test: Choice,

    /// Where `softib bench --listen` is running [default: start both ends here]
    pub(crate) host: Option<String>,

    /// Serve one client, which chooses the test [default: on every address]
    #[arg(long, value_name = "IP", require_equals = true, conflicts_with = "host")]
    pub(crate) listen: Option<Option<IpAddr>>,

    /// The TCP port for the set-up exchange
    #[arg(short, long, default_value_t = 18515)]
    pub(crate) port: u16,

    /// Message sizes, such as 8,4K,1M [default: powers of two from 8; cm: 100]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<u32>,

    /// Messages for each size [default: fewer as they grow]; cm: for each connection [default: 10]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,

    /// bw: messages in flight [default: 100]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    tx_depth: Option<u32>,

    /// bw: the operation [default: write]
    #[arg(short, long, value_enum)]
    op: Option<Operation>,

    /// srq: queue pairs that share the receive queue [default: 16]; cm: connections [default: 1000]
    #[arg(short = 'q', long, visible_alias = "connections", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    num_qp: Option<u32>,

    /// cm: the server's rdma_cm address [default: HOST's, or 127.0.0.1]
    #[arg(long, value_name = "IP", conflicts_with = "listen")]
    pub(crate) cm_addr: Option<IpAddr>,

    #[command(flatten)]
    pub(crate) port_choice: PortChoice,

    /// Print the results as one JSON object
    #[arg(long)]
    pub(crate) json: bool,

    /// Serve the connection on standard input.
    #[arg(long, hide = true)]
    pub(crate) second_end: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
enum Choice {
    /// SEND latency, by ping-pong
    Lat,
    /// Bandwidth and message rate
    Bw,
    /// Ping-pong on many queue pairs that share a receive queue
    Srq,
    /// Many rdma_cm connections at once: the time of each phase
    Cm,
    /// A short summary of lat, bw and srq
    All,
}

impl BenchArgs {
    /// Whether this run starts its own server, and so needs nothing outside its process tree.
    pub fn starts_both_ends(&self) -> bool {
        self.host.is_none() && self.listen.is_none() && !self.second_end
    }

    fn refuse_other_tests_options(&self) -> Result<()> {
        let runs = |choice| self.test == choice || self.test == Choice::All;
        ensure!(self.tx_depth.is_none() || runs(Choice::Bw), "--tx-depth applies only to bw");
        ensure!(self.op.is_none() || runs(Choice::Bw), "--op applies only to bw");
        let cm = self.test == Choice::Cm;
        ensure!(
            self.num_qp.is_none() || runs(Choice::Srq) || cm,
            "--num-qp applies only to srq and cm"
        );
        ensure!(self.cm_addr.is_none() || cm, "--cm-addr applies only to cm");
        ensure!(
            self.port_choice.is_default() || !cm,
            "-d, -i and -x do not apply to cm, where the address chooses the device"
        );
        Ok(())
    }

    /// The test, if it is `cm`.
    pub(crate) fn storm(&self) -> Result<Option<Storm>> {
        if self.test != Choice::Cm {
            return Ok(None);
        }
        self.refuse_other_tests_options()?;
        let size = match self.size[..] {
            [] => DEFAULT_STORM.size,
            [size] => size,
            _ => bail!("cm takes one size"),
        };
        let messages = self.iters.map_or(Ok(DEFAULT_STORM.messages), u32::try_from).ok();
        let messages = messages.context("cm takes fewer than 2^32 messages for each connection")?;
        let connections = self.num_qp.unwrap_or(DEFAULT_STORM.connections);
        let storm = Storm { connections, messages, size };
        storm.check()?;
        Ok(Some(storm))
    }

    /// The tests other than `cm`.
    pub(crate) fn plans(&self) -> Result<Vec<Plan>> {
        self.refuse_other_tests_options()?;
        let bw = |operation| Test::Bw { operation, depth: self.tx_depth.unwrap_or(DEFAULT_DEPTH) };
        let srq = Test::Srq { qps: self.num_qp.unwrap_or(DEFAULT_QPS) };
        let sweep = |largest: u32| (3..=largest.ilog2()).map(|power| 1 << power).collect();
        let tests: Vec<(Test, Vec<u32>)> = match self.test {
            Choice::Lat => vec![(Test::Lat, sweep(1 << 20))],
            Choice::Bw => vec![(bw(self.op.unwrap_or(Operation::Write)), sweep(1 << 20))],
            Choice::Srq => vec![(srq, sweep(64 << 10))],
            Choice::Cm => Vec::new(),
            Choice::All => {
                let streams = [Operation::Send, Operation::Write, Operation::Read]
                    .into_iter()
                    .filter(|&operation| self.op.is_none_or(|chosen| chosen == operation))
                    .map(|operation| (bw(operation), vec![8, 64 << 10]));
                let mut tests = vec![(Test::Lat, vec![8, 4096])];
                tests.extend(streams.chain([(srq, vec![4096])]));
                tests
            }
        };
        let plan = |(test, sizes)| {
            let sizes = if self.size.is_empty() { sizes } else { self.size.clone() };
            Plan::new(test, sizes, self.iters)
        };
        tests.into_iter().map(plan).collect()
    }
}

fn parse_size(text: &str) -> Result<u32, String> {
    let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    unit.and_then(|unit| digits.parse::<u32>().ok()?.checked_mul(unit))
        .filter(|size| (1..=MAX_SIZE).contains(size))
        .ok_or_else(|| "expected a size from 1 to 2G, such as 512, 64K or 1M".to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: BenchArgs,
    }

    fn parse(line: &str) -> BenchArgs {
        Command::parse_from(line.split_whitespace()).args
    }

    #[test]
    fn sizes_take_binary_suffixes() {
        for (text, size) in [("1", 1), ("64K", 65_536), ("3mib", 3 << 20), ("2G", 1 << 31)] {
            assert_eq!(parse_size(text), Ok(size));
        }
        for text in ["", "0", "K", "-1", "1.5K", "3G", "4G", "8x"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_run_with_no_peer_starts_both_ends() {
        assert!(parse("bench").starts_both_ends());
        assert!(parse("bench bw -s 8").starts_both_ends());
        for line in ["bench bw localhost", "bench --listen bw", "bench --second-end lat"] {
            assert!(!parse(line).starts_both_ends(), "{line}");
        }
    }

    #[test]
    fn another_tests_option_is_refused() {
        let error = parse("bench lat -t 4").plans().unwrap_err();
        assert_eq!(error.to_string(), "--tx-depth applies only to bw");
    }
}
