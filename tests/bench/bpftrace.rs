//! The baseline: what an expert who was given the provider's function addresses would write in bpftrace,
//! for operations, bytes and latency per QP, and polls per CQ.

use rdmatrace_tests::{Cmd, Test, cmd};

/// For ibv_post_send and ibv_poll_cq. The offsets are those of ibv_qp, ibv_send_wr, ibv_sge and ibv_wc.
const CLASSIC: &str = "
uprobe:<post_send> { @queue[tid] = arg0; @list[tid] = arg1; }
uretprobe:<post_send> /retval == 0/ {
  $qp_num = *uptr((uint32 *)(@queue[tid] + 52));
  $request = @list[tid];
  @since[$qp_num] = nsecs;
  unroll(16) {
    if ($request) {
      $sge = *uptr((uint64 *)($request + 16));
      $opcode = *uptr((uint32 *)($request + 28));
      @requests[$qp_num, $opcode] = stats(*uptr((uint32 *)($sge + 8)));
      $request = *uptr((uint64 *)($request + 8));
    }
  }
}
uprobe:<poll_cq> { @cq[tid] = arg0; @completions[tid] = arg2; }
uretprobe:<poll_cq> {
  $found = (int32)retval > 0;
  @polls[@cq[tid], $found] = count();
  if ($found) {
    $qp_num = *uptr((uint32 *)(@completions[tid] + 28));
    @latency[$qp_num] = hist(nsecs - @since[$qp_num]);
  }
}";

/// For ibv_wr_* and ibv_start_poll.
const EXTENDED: &str = "
uprobe:<wr_rdma_write> { @qp_num[tid] = *uptr((uint32 *)(arg0 + 52)); }
uprobe:<wr_set_sge> { @length[tid] = (uint32)arg3; }
uretprobe:<wr_complete> /retval == 0/ { @requests[@qp_num[tid], 0] = stats(@length[tid]); @since[tid] = nsecs; }
uprobe:<start_poll> { @cq[tid] = arg0; }
uretprobe:<start_poll> {
  $found = (int32)retval == 0;
  @polls[@cq[tid], $found] = count();
  if ($found) { @latency[@cq[tid]] = hist(nsecs - @since[tid]); }
}";

/// Runs `verbs-loop ROUND ARGUMENTS` under bpftrace, checks that it saw `polls` polls, and gives the output.
pub fn trace_loop(t: &Test, round: &str, arguments: &str, polls: u64) -> String {
    let mut script = if round == "wr" { EXTENDED } else { CLASSIC }.to_owned();
    for line in t.run(&cmd!("verbs-loop {round} 1 --locate")).success().stdout.lines() {
        if let [name, file, offset] = line.split('\t').collect::<Vec<_>>()[..] {
            let file = std::fs::canonicalize(file).expect("the provider is on disk");
            script = script.replace(&format!("<{name}>"), &format!("{}:{offset}", file.display()));
        }
    }
    let program = std::env::current_exe().expect("we exist").with_file_name("verbs-loop");
    let command: Cmd = cmd!("bpftrace --unsafe -e")
        .arg(script)
        .arg("-c")
        .arg(format!("{} {round} {arguments}", program.display()))
        .env("BPFTRACE_MAP_KEYS_MAX", 1 << 15);
    let output = t.run(&command).success().stdout;
    let is_total = |line: &str| line.starts_with("@polls[") && line.ends_with(&format!("]: {polls}"));
    assert!(output.lines().any(is_total), "bpftrace missed rounds");
    output
}
