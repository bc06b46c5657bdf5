//! The command line, and the tests that it asks for.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;

use crate::plan::{MAX_SIZE, Operation, Plan, Test};
use crate::sockets::{Role, SocketTest, Transports};
use crate::storm::Storm;
use crate::verbs::PortChoice;

const DEFAULT_DEPTH: u32 = 100;
const DEFAULT_QPS: u32 = 16;
const DEFAULT_STORM: Storm = Storm { connections: 1000, messages: 10, size: 100 };
const DEFAULT_WRITE_SIZE: u32 = 128_000;
const DEFAULT_STREAM_BYTES: u64 = 2_000_000_000;
const DEFAULT_EXCHANGES: u64 = 20_000;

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

    /// Message sizes, such as 8,4K,1M [default: powers of two from 8; cm: 100; stream: 128000]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<u32>,

    /// Messages for each size [default: fewer as they grow]; cm: for each connection [default: 10];
    /// stream: writes [default: 2 GB in all]; integrity: random exchanges [default: 20000]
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

    /// stream, integrity: what to run over [default: both]
    #[arg(long, value_enum)]
    pub(crate) transport: Option<Transports>,

    /// integrity: the seed of the payloads, lengths and splits [default: 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    #[command(flatten)]
    pub(crate) port_choice: PortChoice,

    /// Print the results as one JSON object
    #[arg(long)]
    pub(crate) json: bool,

    /// Serve the connection on standard input.
    #[arg(long, hide = true)]
    pub(crate) second_end: bool,

    /// Be this end of a socket test.
    #[arg(long, hide = true, value_enum)]
    pub(crate) socket_end: Option<Role>,

    /// The port that the client of a socket test connects to.
    #[arg(long, hide = true, default_value_t = 0)]
    pub(crate) socket_port: u16,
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
    /// Socket throughput in one direction, over TCP and SDP
    Stream,
    /// Socket ping-pong that checks every byte, over TCP and SDP
    Integrity,
    /// A short summary of lat, bw and srq
    All,
}

impl BenchArgs {
    /// Whether this run starts its own server, and so needs nothing outside its process tree.
    pub fn starts_both_ends(&self) -> bool {
        self.host.is_none() && self.listen.is_none() && !self.second_end
    }

    /// Whether the test is a TCP program, which needs libsdp.so preloaded and no RDMA device.
    pub fn uses_sockets(&self) -> bool {
        matches!(self.test, Choice::Stream | Choice::Integrity)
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
        ensure!(
            self.transport.is_none() || self.uses_sockets(),
            "--transport applies only to stream and integrity"
        );
        let integrity = self.test == Choice::Integrity;
        ensure!(self.seed.is_none() || integrity, "--seed applies only to integrity");
        Ok(())
    }

    /// The test, if it is `stream` or `integrity`.
    pub(crate) fn socket_test(&self) -> Result<Option<SocketTest>> {
        if !self.uses_sockets() {
            return Ok(None);
        }
        self.refuse_other_tests_options()?;
        ensure!(
            self.starts_both_ends(),
            "stream and integrity start both ends here, and take neither HOST nor --listen"
        );
        ensure!(self.port_choice.is_default(), "-d, -i and -x do not apply to stream or integrity");
        if self.test == Choice::Integrity {
            ensure!(self.size.is_empty(), "--size does not apply to integrity");
            let seed = self.seed.unwrap_or(1);
            let random_exchanges = self.iters.unwrap_or(DEFAULT_EXCHANGES);
            return Ok(Some(SocketTest::Integrity { seed, random_exchanges }));
        }
        ensure!(self.size.len() <= 1, "stream takes one size");
        let size = self.size.first().copied().unwrap_or(DEFAULT_WRITE_SIZE);
        let writes = self.iters.unwrap_or(DEFAULT_STREAM_BYTES.div_ceil(size.into()));
        ensure!(writes.checked_mul(size.into()).is_some(), "stream takes fewer than 2^64 bytes");
        Ok(Some(SocketTest::Stream { size, writes }))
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
            Choice::Cm | Choice::Stream | Choice::Integrity => Vec::new(),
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
    fn socket_tests_have_defaults_and_take_no_host() {
        let test = |line| parse(line).socket_test();
        let stream = SocketTest::Stream { size: 128_000, writes: 15_625 };
        assert_eq!(test("bench stream").unwrap(), Some(stream));
        assert_eq!(test("bench bw").unwrap(), None);
        for line in ["bench stream localhost", "bench stream --seed 2", "bench integrity -s 8"] {
            assert!(test(line).is_err(), "{line}");
        }
    }

    #[test]
    fn another_tests_option_is_refused() {
        let error = parse("bench lat -t 4").plans().unwrap_err();
        assert_eq!(error.to_string(), "--tx-depth applies only to bw");
    }
}
