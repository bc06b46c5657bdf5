//! `softib fault`.

use anyhow::{Context, Result, bail};
use softib_control::{Call, FaultSpec, Reply};

use crate::options::FabricOption;
use crate::output::{self, Refusal, align, escape};

const FAULTS: &str = "\
Faults:
  fail=VERB[@WHEN][:ERRNO]       a call fails, as in fail=ibv_reg_mr@3:ENOMEM
  fail=request[@WHEN][:STATUS]   a send request fails, as in fail=request@5:RETRY_EXC_ERR
  delay-completions=TIME[@WHEN]  send requests complete that much later
  port-down, port-up             an adapter's link
  partition=NODE/NODE, heal      two nodes lose each other; all find each other again
  qp-fatal, cq-fatal             a QP or a CQ fails
  device-fatal, device-removal   an adapter fails; it also disappears
  cm-reject[@WHEN][:REASON]      rdma_connect or rdma_accept ends in REJECTED
  cm-timeout[@WHEN][:TIME]       the same, in UNREACHABLE
  drop, dup, reorder, corrupt=RATE; delay=TIME; seed=N    harm packets

WHEN is N (the Nth in each process), N+ (and all later ones) or a rate such as 1%. Faults that befall
an object count send requests, also take a time such as @250ms, and without @WHEN happen at once
(in --faults, at the first request if they find no object before).
In --faults, aim a fault by writing pid=, program=, node=, device=, qp=, nth-qp= or for= after it.";

#[derive(clap::Args)]
#[command(after_help = FAULTS)]
pub struct Args {
    /// The faults. Without any, lists those that are in force
    #[arg(value_name = "FAULT")]
    specs: Vec<String>,

    /// Only in this process
    #[arg(long)]
    pid: Option<String>,

    /// Only in processes of this name
    #[arg(long, value_name = "NAME")]
    program: Option<String>,

    /// Only on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,

    /// Only on adapters of this name
    #[arg(long, value_name = "NAME")]
    device: Option<String>,

    /// Only on this QP
    #[arg(long, value_name = "QPN")]
    qp: Option<String>,

    /// End a port-down, partition or device-removal after this long
    #[arg(long = "for", value_name = "TIME")]
    duration: Option<String>,

    /// First forget the faults that this command has set, and end their outages
    #[arg(long)]
    clear: bool,

    /// Print those that are in force afterwards, as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    fabric: FabricOption,
}

fn read_spec(args: &Args) -> Result<FaultSpec, String> {
    let mut spec =
        if args.specs.is_empty() { FaultSpec::default() } else { args.specs.join(",").parse()? };
    let Args { pid, program, node, device, qp, duration, .. } = args;
    for (name, value) in [
        ("pid", pid),
        ("program", program),
        ("node", node),
        ("device", device),
        ("qp", qp),
        ("for", duration),
    ] {
        let Some(value) = value else { continue };
        if spec.injected_faults.is_empty() || spec.packets.is_some() {
            return Err(format!(
                "--{name} needs a fault to aim, and packet faults are the whole fabric's"
            ));
        }
        let qualified =
            spec.injected_faults.iter_mut().try_for_each(|fault| fault.qualify(name, value));
        qualified.map_err(|cause| format!("--{name}: {cause}"))?;
    }
    Ok(spec)
}

pub fn main(args: Args) -> Result<()> {
    let FaultSpec { packets, injected_faults: faults } =
        read_spec(&args).map_err(Refusal::Usage)?;
    let location = args.fabric.resolve()?;
    let mut daemon = crate::daemon::open(&location)?
        .with_context(|| format!("fabric {location} is not running"))?;
    let asked = faults.len() as u64;
    let clear = args.clear;
    let fired = match daemon.call(&Call::Provoke { faults, packets, clear })? {
        Reply::Count(fired) => fired,
        reply => bail!("the daemon answered {reply:?}"),
    };
    let status = daemon.status()?;
    if args.json {
        return output::print_json(
            &serde_json::json!({ "fired": fired, "provoked": status.injected, "faults": status.faults }),
        );
    }
    let mut text = if asked > 0 {
        format!("{fired} fired, {} waiting.\n", asked - fired)
    } else {
        String::new()
    };
    let rows = status.injected.iter().map(|fault| {
        let origin = fault.pid.map_or("softib fault".into(), |pid| format!("pid {pid}"));
        format!("{}\t{origin}\t{}\n", escape(&fault.spec), fault.fired)
    });
    let rows: String =
        rows.chain(status.faults.map(|packets| format!("{packets}\tfabric\t-\n"))).collect();
    text += &if rows.is_empty() {
        "No fault is in force.\n".into()
    } else {
        align(&format!("FAULT\tFROM\tFIRED\n{rows}"))
    };
    output::print(text)
}
