//! ib_{send,write,read,atomic}_{lat,bw}.

use crate::support::{Fabric, Port};

/// A result row's message size and message count. Its timings go unchecked: perftest prints
/// 0 or inf there whenever it is preempted while it calibrates its clock.
type Row = (u64, u64);

/// Runs a program between two nodes. Its client must report `rows` and print each of `settings`.
fn perftest(options: &str, program: &str, settings: &[&str], rows: &[Row]) {
    let (fabric, port) = (Fabric::polling(), Port::free());
    let program = format!("{options} -- {program} -F -p {port}");
    // The server of a one-sided test posts nothing.
    let server = format!("run --node a {program}");
    let client = format!("run --node b --require-traffic {program} 127.0.0.1");
    let [server, client] = fabric.pair(&port, &server, &client);

    let reported: Vec<Row> = client.stdout.lines().filter_map(parse_row).collect();
    assert_eq!(reported, rows);
    let words = client.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for setting in ["Device : softib0"].iter().chain(settings) {
        assert!(words.contains(setting), "no {setting:?}");
    }
    for end in [server, client] {
        assert!(!end.stderr.contains("softib:"), "a request failed");
    }
}

fn parse_row(line: &str) -> Option<Row> {
    let mut words = line.split_whitespace();
    Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?))
}

/// The rows of `-a`, which doubles the size from 2 bytes.
fn sweep(largest: u64, count: u64) -> Vec<Row> {
    (1..=largest.ilog2()).map(|power| (1 << power, count)).collect()
}

/// One test for each line: its name, the command, what it must print and the rows it must report.
macro_rules! cases {
    ($($(#[$mark:meta])? $name:ident: $program:literal, $settings:expr => $rows:expr;)*) => {$(
        #[test]
        $(#[$mark])?
        fn $name() {
            perftest("", $program, &$settings, &$rows);
        }
    )*};
}

const RC: [&str; 2] = ["Connection type : RC", "Mtu : 4096[B]"];
const UC: [&str; 1] = ["Connection type : UC"];
const UD: [&str; 1] = ["Connection type : UD"];
const SRQ: [&str; 1] = ["Using SRQ : ON"];
const BOTH_WAYS: [&str; 1] = ["Bidirectional BW Test"];
const EIGHT_QPS: [&str; 1] = ["Number of qps : 8"];

cases! {
    send_lat: "ib_send_lat", RC => [(2, 1000)];
    write_lat: "ib_write_lat", RC => [(2, 1000)];
    read_lat: "ib_read_lat", RC => [(2, 1000)];
    atomic_lat: "ib_atomic_lat", RC => [(8, 1000)];
    send_bw: "ib_send_bw", RC => [(65_536, 1000)];
    write_bw: "ib_write_bw", RC => [(65_536, 5000)];
    read_bw: "ib_read_bw", RC => [(65_536, 1000)];
    atomic_bw: "ib_atomic_bw", RC => [(8, 1000)];

    compare_and_swap_lat: "ib_atomic_lat -A CMP_AND_SWAP", ["CMP_AND_SWAP"] => [(8, 1000)];
    #[ignore = "long"]
    compare_and_swap_bw: "ib_atomic_bw -A CMP_AND_SWAP", ["CMP_AND_SWAP"] => [(8, 1000)];
    send_lat_events: "ib_send_lat -e", RC => [(2, 1000)];
    send_bw_events: "ib_send_bw -e", RC => [(65_536, 1000)];

    // The atomic programs refuse -a.
    #[ignore = "long"]
    send_lat_all_sizes: "ib_send_lat -a -n 20", RC => sweep(8 << 20, 20);
    #[ignore = "long"]
    write_lat_all_sizes: "ib_write_lat -a -n 20", RC => sweep(8 << 20, 20);
    #[ignore = "long"]
    read_lat_all_sizes: "ib_read_lat -a -n 20", RC => sweep(8 << 20, 20);
    send_bw_all_sizes: "ib_send_bw -a -n 20", RC => sweep(8 << 20, 20);
    write_bw_all_sizes: "ib_write_bw -a -n 20", RC => sweep(8 << 20, 20);
    read_bw_all_sizes: "ib_read_bw -a -n 20", RC => sweep(8 << 20, 20);

    send_bw_both_ways: "ib_send_bw -b -n 1000", BOTH_WAYS => [(65_536, 1000)];
    #[ignore = "long"]
    write_bw_both_ways: "ib_write_bw -b -n 1000", BOTH_WAYS => [(65_536, 1000)];
    #[ignore = "long"]
    read_bw_both_ways: "ib_read_bw -b -n 1000", BOTH_WAYS => [(65_536, 1000)];
    #[ignore = "long"]
    atomic_bw_both_ways: "ib_atomic_bw -b -n 1000", BOTH_WAYS => [(8, 1000)];

    send_bw_8_qps: "ib_send_bw -q 8 -n 1000", EIGHT_QPS => [(65_536, 8000)];
    #[ignore = "long"]
    write_bw_8_qps: "ib_write_bw -q 8 -n 1000", EIGHT_QPS => [(65_536, 8000)];
    #[ignore = "long"]
    read_bw_8_qps: "ib_read_bw -q 8 -n 1000", EIGHT_QPS => [(65_536, 8000)];
    #[ignore = "long"]
    atomic_bw_8_qps: "ib_atomic_bw -q 8 -n 1000", EIGHT_QPS => [(8, 8000)];

    // Only the SEND programs take --use-srq.
    send_lat_srq: "ib_send_lat --use-srq", SRQ => [(2, 1000)];
    #[ignore = "long"]
    send_bw_srq: "ib_send_bw --use-srq", SRQ => [(65_536, 1000)];
    send_bw_srq_8_qps: "ib_send_bw --use-srq -q 8", SRQ => [(65_536, 8000)];

    // UC and UD drop what finds no receive, and the server would wait for it for ever.
    // So ib_send_bw sends no more than the 512 that are posted at the start.
    send_lat_uc: "ib_send_lat -c UC", UC => [(2, 1000)];
    #[ignore = "long"]
    write_lat_uc: "ib_write_lat -c UC", UC => [(2, 1000)];
    send_bw_uc: "ib_send_bw -c UC -n 500", UC => [(65_536, 500)];
    write_bw_uc: "ib_write_bw -c UC -n 1000", UC => [(65_536, 1000)];
    send_lat_ud: "ib_send_lat -c UD -a -n 500", UD => sweep(4096, 500);
    send_bw_ud: "ib_send_bw -c UD -s 4096 -n 500", UD => [(4096, 500)];
}

#[test]
fn finds_its_way_on_each_link() {
    for (link, setting) in
        [("--link ib", "Link type : IB"), ("--link roce", "Link type : Ethernet")]
    {
        perftest(link, "ib_send_lat", &[setting], &[(2, 1000)]);
        perftest(link, "ib_read_bw", &[setting], &[(65_536, 1000)]);
    }
}

#[test]
#[ignore = "long"]
fn write_bw_moves_512_mib_at_depth_4_in_every_size_from_16_kib_to_2_mib() {
    for size in (14..=21).map(|power| 1 << power) {
        let count = (512 << 20) / size;
        // Finding the peak takes time quadratic in the count.
        let program = format!("ib_write_bw -s {size} -n {count} -t 4 --noPeak");
        perftest("", &program, &["TX depth : 4"], &[(size, count)]);
    }
}
