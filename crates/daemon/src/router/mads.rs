//! Takes MADs between the managers, the subnet and programs, and their events to whom they concern.

use std::time::{Duration, Instant};

use softib_control::{AgentRequest, Failure};

use crate::answer::Answer;
use crate::handles::AdapterId;
use crate::management;
use crate::management::{Event, MadPortId, Reached, Switch, Taken};
use crate::registry::Registry;
use crate::timers::Timer;

const TRAP_PERIOD: Duration = Duration::from_millis(250);
const MESSAGES_PER_TURN: usize = 64;

impl Registry {
    /// Carries MADs and events until all ports are quiet.
    pub fn run_managers(&mut self) {
        while self.managers.is_busy() {
            let now = self.read_clock();
            let Some((adapter, event)) = self.managers.poll(now, &mut self.subnet) else {
                continue;
            };
            match event {
                Event::Cm(comm, event) => {
                    if !self
                        .with_sdp(|sdp, view| sdp.handle_cm_event(view, (adapter, comm), &event))
                    {
                        self.with_cm(|cm, view| cm.handle_event(view, adapter, comm, event));
                    }
                }
                Event::Mad(event) => self.mad_ports.deliver(adapter, event),
                Event::Transmit(datagram) => {
                    self.carry_mad(now, |switch, view| switch.carry(view, adapter, datagram));
                }
                Event::Deadline(time) => self.timers.set_at(Timer::Manager(adapter), time),
            }
        }
    }

    /// Sends the traps that are new, and with `again` those that have not been repressed.
    pub fn send_traps(&mut self, again: bool) {
        for (from, lid, trap) in self.subnet.topology.network.send_traps(again) {
            self.carry_mad(self.timers.now(), |switch, view| {
                switch.carry_smp(view, from, lid, trap)
            });
        }
        if self.subnet.topology.network.has_traps() {
            self.timers.set(Timer::Traps, TRAP_PERIOD);
        }
    }

    fn carry_mad(
        &mut self,
        now: Instant,
        carry: impl FnOnce(&mut Switch, &mut management::View) -> Reached,
    ) {
        let mut view = management::View {
            now,
            fabric: self.objects.fabric,
            subnet: &mut self.subnet,
            managers: &mut self.managers,
            link: &mut self.link,
            recorder: &self.objects.recorder,
            account_traffic: &mut |subnet| {
                self.objects.meters.account_all(&self.objects.qps, subnet)
            },
        };
        if carry(&mut self.switch, &mut view) == Reached::SubnetAgent {
            self.follow_network();
        }
    }

    pub fn claim_sm(&mut self, adapter: AdapterId) -> Result<Answer, Failure> {
        // It may have closed the device just now.
        if let Some(holder) = self.mad_ports.sm_at(adapter) {
            self.serve_mad_port(holder);
        }
        let answer = self.mad_ports.claim_sm(&mut self.subnet, adapter)?;
        self.follow_network();
        Ok(answer)
    }

    pub fn register_agent(
        &mut self,
        port: MadPortId,
        request: AgentRequest,
    ) -> Result<u32, Failure> {
        // A port that was closed just now has given its methods up.
        if request.methods != 0 {
            for other in self.mad_ports.handles() {
                self.serve_mad_port(other);
            }
        }
        self.mad_ports.register_agent(&self.subnet, &mut self.managers, port, request)
    }

    pub fn unregister_agent(&mut self, port: MadPortId, agent: u32) -> Result<(), Failure> {
        while self.take_message(port) {}
        self.mad_ports.unregister_agent(&self.subnet, &mut self.managers, port, agent)
    }

    pub fn serve_mad_port(&mut self, port: MadPortId) {
        self.mad_ports.flush_backlog(port);
        for _ in 0..MESSAGES_PER_TURN {
            if !self.take_message(port) {
                break;
            }
        }
    }

    /// False if there is none.
    fn take_message(&mut self, port: MadPortId) -> bool {
        match self.mad_ports.take_message(&mut self.subnet, &mut self.managers, port) {
            Taken::Nothing => return false,
            Taken::Sent => self.run_managers(),
            Taken::ManagerLeft => self.follow_network(),
            Taken::Other => {}
        }
        true
    }
}
