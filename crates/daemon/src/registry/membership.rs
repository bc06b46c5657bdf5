//! Processes joining and leaving.

use std::os::fd::OwnedFd;

use softib_adapter::fabric;
use softib_adapter::fabric::{MEMBER_INDEX_BITS, MemberConfig, MemberId};
use softib_control::{Failure, Hello, Reply, Tally, Welcome};
use softib_shm::PeerMemory;
use softib_shm::descriptor::GuardedFd;
use softib_transport::limits;

use super::Registry;
use crate::aliases::Aliases;
use crate::answer::Answer;
use crate::checking::Observer;
use crate::displaced::Displaced;
use crate::members::Member;
use crate::revocation::Revocation;
use crate::threads::Threads;

/// For each `--require-traffic` run, the traffic of its QPs that are gone.
pub type Runs = rustc_hash::FxHashMap<u64, Tally>;

impl Registry {
    pub fn join(
        &mut self,
        hello: Hello,
        pid: i32,
        memory: OwnedFd,
        threads: Box<dyn Threads>,
        page_file: Option<OwnedFd>,
    ) -> Result<(MemberId, Answer), Failure> {
        let devices = self.subnet.devices_of(&hello.node_settings.node, &hello.devices)?;
        self.join_node(&hello.node_settings, false)?;
        let node = hello.node_settings.node;
        let adapters: Vec<_> =
            devices.iter().map(|name| self.adapter(&node, name)).collect::<Result<_, _>>()?;
        let sysfs = self.subnet.sysfs_tree(&adapters)?;
        let descriptors =
            vec![self.objects.store.heap().file.try_clone()?, self.objects.doorbell().try_clone()?];
        let is_writable = rustix::fs::fcntl_getfl(&memory)?.contains(rustix::fs::OFlags::RDWR);
        let by_descriptor = PeerMemory::Descriptor(GuardedFd::new(memory)?);

        let (index, generation) =
            self.member_indices.take(self.objects.members.len(), limits::PROCESSES)?;
        let id = MemberId(generation << MEMBER_INDEX_BITS | index);
        let config = MemberConfig {
            id,
            pids: [hello.pid, pid],
            cookie_address: hello.cookie_address,
            cookie: hello.cookie,
            has_page_file: page_file.is_some(),
        };
        let by_pid = config.memory_by_pid();
        if by_pid.is_none() && !is_writable {
            self.member_indices.give_back(index, generation);
            let cause = "this process's memory cannot be written: mount /proc writable, or let \
                         the daemon use process_vm_writev (see `softib doctor`)";
            return Err(Failure::new(libc::ENODEV, cause));
        }
        self.objects.fabric.member(id).gates.reset();
        self.objects.fabric.key(id.alias_key()).forget_staging_cqs();
        fabric::publish(&self.objects.fabric.member(id).config, Some(&config));
        let infos =
            adapters.iter().map(|adapter| self.subnet.adapters[*adapter].info.clone()).collect();
        let member = Member {
            config,
            program: hello.program.chars().take(32).collect(),
            node,
            adapters,
            runs: hello.runs,
            journals: hello.journals.into(),
            qps_created: 0,
            by_pid,
            by_descriptor,
            threads,
            page_file,
            displaced: Displaced::default(),
            aliases: Aliases::default(),
        };
        self.objects.recorder.welcome(id, member.pid(), &member.program);
        self.objects.checked.extend(member.journals.borrow().checks().then_some(id));
        self.objects.members.insert(id, member);
        self.plan_faults_of(id, hello.faults);
        Ok((
            id,
            Answer {
                reply: Reply::Welcome(Welcome { member: id, adapters: infos, sysfs }),
                descriptors,
            },
        ))
    }

    pub fn remove_member(&mut self, id: MemberId) {
        // After an exec the pid lives on, with memory that is none of our business.
        if let Some(member) = self.objects.members.get_mut(&id) {
            member.by_pid = None;
        }
        self.objects.fabric.member(id).gates.reset();
        for context in
            self.objects.devices.contexts.handles_where(|context| context.owner.member == id)
        {
            self.close_device(context);
        }
        // Nobody is left to wait for the copies that this has revoked.
        self.objects.revoked = Revocation::default();
        self.remove_ids_of(id);
        fabric::publish::<MemberConfig, 7>(&self.objects.fabric.member(id).config, None);
        self.forget_faults(Some(id));
        Observer::of(&self.objects).report_unmapped(None);
        self.objects.checked.remove(&id);
        self.objects.recorder.take_leave(id, self.objects.fabric.trace);
        self.objects.members.remove(&id);
        self.plan_closing_sockets();
        self.member_indices.give_back(id.index(), id.0 >> MEMBER_INDEX_BITS);
    }

    pub(super) fn memory_of(&self, id: MemberId) -> Result<Answer, Failure> {
        match self.objects.members.get(&id).map(|member| &member.by_descriptor) {
            Some(PeerMemory::Descriptor(file)) => Answer::lending(file),
            _ => Err(Failure::new(libc::ESRCH, "that process has left")),
        }
    }

    pub(super) fn pages_of(&self, id: MemberId) -> Result<Answer, Failure> {
        match self.objects.members.get(&id).and_then(|member| member.page_file.as_ref()) {
            Some(file) => Answer::lending(file),
            None => Err(Failure::new(libc::ESRCH, "that process shares no pages")),
        }
    }

    /// For a QP of `owner` that is being destroyed.
    pub fn count_for_runs(&mut self, owner: MemberId, qpn: u32) {
        let tally = self.tally_of(qpn);
        for run in &self.objects.members[&owner].runs {
            self.runs.entry(*run).and_modify(|total| total.add(tally));
        }
    }

    fn tally_of(&self, qpn: u32) -> Tally {
        let record = self.objects.fabric.qp(qpn);
        Tally {
            messages: record.messages(),
            requested_bytes: record.requester.traffic.bytes(),
            served_bytes: record.served.bytes(),
        }
    }

    /// Starts to count for a run, and gives the count so far.
    pub fn traffic_of(&mut self, run: u64) -> Tally {
        let mut total = *self.runs.entry(run).or_default();
        for qpn in self
            .objects
            .qps
            .handles_where(|qp| self.objects.members[&qp.owner.member].runs.contains(&run))
        {
            total.add(self.tally_of(qpn));
        }
        for tally in self.sdp.traffic_of(run) {
            total.add(tally);
        }
        total
    }
}
