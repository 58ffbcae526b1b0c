//! The counters of queue pairs and shared receive queues.

counters! {
    /// The counters of a queue pair. A row that counts send WRs must not follow `PostInline`: see `Batch`.
    EpCounter in Ep {
        PostSend, "post_send", Counter, Count, ["DCNT_EP_POST_SEND"], "Sends on a connected QP, with or without immediate data.";
        PostSendBytes, "post_send_bytes", Counter, Bytes, ["DCNT_EP_POST_SEND_DATA"], "Bytes in those sends.";
        PostWrite, "post_write", Counter, Count, ["DCNT_EP_POST_WRITE"], "RDMA writes.";
        PostWriteBytes, "post_write_bytes", Counter, Bytes, ["DCNT_EP_POST_WRITE_DATA"], "Bytes in those writes.";
        PostWriteImm, "post_write_imm", Counter, Count, ["DCNT_EP_POST_WRITE_IMM"], "RDMA writes with immediate data.";
        PostWriteImmBytes, "post_write_imm_bytes", Counter, Bytes, ["DCNT_EP_POST_WRITE_IMM_DATA"], "Bytes in those writes.";
        PostRead, "post_read", Counter, Count, ["DCNT_EP_POST_READ"], "RDMA reads.";
        PostReadBytes, "post_read_bytes", Counter, Bytes, ["DCNT_EP_POST_READ_DATA"], "Bytes that those reads ask for.";
        PostCmpSwap, "post_cmp_swap", Counter, Count, ["DCNT_EP_POST_CMP_SWAP"], "Atomic compare-and-swaps.";
        PostFetchAdd, "post_fetch_add", Counter, Count, ["DCNT_EP_POST_FETCH_ADD"], "Atomic fetch-and-adds.";
        PostOther, "post_other", Counter, Count, [], "Other requests on the send queue: binds, invalidations, flushes, TSO, a vendor's own.";
        PostSignaled, "post_signaled", Counter, Count, [], "Send-queue requests that ask for a completion, by their flag or by sq_sig_all.";
        PostInline, "post_inline", Counter, Count, [], "Send-queue requests with inline data.";
        PostSendUd, "post_send_ud", Counter, Count, ["DCNT_EP_POST_SEND_UD"], "Datagram sends.";
        PostSendUdBytes, "post_send_ud_bytes", Counter, Bytes, ["DCNT_EP_POST_SEND_UD_DATA"], "Bytes in those datagrams.";
        PostRecv, "post_recv", Counter, Count, ["DCNT_EP_POST_RECV"], "Receive buffers posted to the QP itself.";
        PostRecvBytes, "post_recv_bytes", Counter, Bytes, ["DCNT_EP_POST_RECV_DATA"], "The capacity of those buffers.";
        PostRefused, "post_refused", Counter, Count, [], "Calls to post that the provider refused, whole or from some request on.";
        PostRefusedEnomem, "post_refused_enomem", Counter, Count, [], "Those refused with ENOMEM or ENOSPC: usually a full queue.";
        PostRefusedEinval, "post_refused_einval", Counter, Count, [], "Those refused with EINVAL.";
        SendCompletions, "send_completions", Counter, Count, [], "Successful completions of send-queue requests.";
        RecvCompletions, "recv_completions", Counter, Count, [], "Successful receive completions of every kind.";
        Recv, "recv", Counter, Count, ["DCNT_EP_RECV"], "Sends received without immediate data.";
        RecvBytes, "recv_bytes", Counter, Bytes, ["DCNT_EP_RECV_DATA"], "Bytes in those sends.";
        RecvImm, "recv_imm", Counter, Count, ["DCNT_EP_RECV_IMM"], "Sends received with immediate data.";
        RecvImmBytes, "recv_imm_bytes", Counter, Bytes, ["DCNT_EP_RECV_IMM_DATA"], "Bytes in those sends.";
        RecvRdmaImm, "recv_rdma_imm", Counter, Count, ["DCNT_EP_RECV_RDMA_IMM"], "RDMA writes with immediate data that arrived.";
        RecvRdmaImmBytes, "recv_rdma_imm_bytes", Counter, Bytes, ["DCNT_EP_RECV_RDMA_IMM_DATA"], "Bytes in those writes.";
        RecvUd, "recv_ud", Counter, Count, ["DCNT_EP_RECV_UD"], "Datagrams received.";
        RecvUdBytes, "recv_ud_bytes", Counter, Bytes, ["DCNT_EP_RECV_UD_DATA"], "Their payload, without the 40-byte header area.";
        CompletionErrors, "completion_errors", Counter, Count, [], "Completions with an error other than a flush.";
        Flushes, "flushes", Counter, Count, [], "Requests flushed from a QP in the error state.";
        Connect, "connect", Counter, Count, ["DCNT_EP_CONNECT"], "Connections that this side started. Without the CM: a connected QP reaching RTR.";
        Disconnect, "disconnect", Counter, Count, ["DCNT_EP_DISCONNECT"], "Disconnects that this side asked for, at most one per connection. Without the CM: a connected QP moved to ERR or RESET, or destroyed.";
        Posts, "posts", Counter, Count, [], "Requests of every kind that the send queue accepted.";
        SendWindow, "send_window", Level, Count, [], "Send-queue requests that no polled completion has retired yet.";
        SendWindowMax, "send_window_max", HighWater, Count, [], "The greatest send window.";
        RecvDepth, "recv_depth", Level, Count, [], "Receive buffers posted and not yet polled.";
        RecvDepthMax, "recv_depth_max", HighWater, Count, [], "The greatest receive depth.";
    }
}

// The counting reaches some counters by their distance from others, so these check the order.
const _: () = {
    use EpCounter::*;
    let with_bytes = [
        (PostSend, PostSendBytes),
        (PostWrite, PostWriteBytes),
        (PostWriteImm, PostWriteImmBytes),
        (PostRead, PostReadBytes),
        (Recv, RecvBytes),
        (RecvImm, RecvImmBytes),
        (RecvRdmaImm, RecvRdmaImmBytes),
    ];
    let mut index = 0;
    while index < with_bytes.len() {
        let (count, bytes) = with_bytes[index];
        assert!(bytes as usize == count as usize + 1, "a counter's bytes must be the next row");
        index += 1;
    }
    assert!(PostReadBytes as usize == 7, "the four kinds of request that have bytes must come first");
    assert!((PostOther as usize) < 16, "an opcode's counter must fit in four bits");
    assert!((PostSignaled as usize) < PostInline as usize, "a batch has cells only up to PostInline");
    assert!(Connect as usize == Flushes as usize + 1, "a slot has cells only up to Flushes");
};

counters! {
    /// The counters of a shared receive queue.
    SrqCounter in Srq {
        PostSrqRecv, "post_srq_recv", Counter, Count, [], "Receive buffers posted.";
        PostSrqRecvBytes, "post_srq_recv_bytes", Counter, Bytes, [], "The capacity of those buffers.";
        PostRefused, "post_refused", Counter, Count, [], "Calls to post that the provider refused, whole or from some request on.";
        SrqDepth, "srq_depth", Level, Count, [], "Receive buffers that are posted and that no message has taken.";
    }
}
