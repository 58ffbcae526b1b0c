//! The counters of one process's use of one device.

counters! {
    /// The counters of an IA. Those up to `MrLiveBytes` come from the calls of the control path, and those
    /// from `Listen` to `AsyncCqErrors` from the kernel.
    IaCounter in Ia {
        PdAlloc, "pd_alloc", Counter, Count, ["DCNT_IA_PZ_CREATE"], "Protection domains allocated.";
        PdFree, "pd_free", Counter, Count, ["DCNT_IA_PZ_FREE"], "Protection domains freed.";
        MrReg, "mr_reg", Counter, Count, ["DCNT_IA_LMR_CREATE", "DCNT_IA_MEM_ALLOC"], "Memory regions registered.";
        MrRegBytes, "mr_reg_bytes", Counter, Bytes, ["DCNT_IA_MEM_ALLOC_DATA"], "Bytes in those regions.";
        MrDereg, "mr_dereg", Counter, Count, ["DCNT_IA_LMR_FREE", "DCNT_IA_MEM_FREE"], "Memory regions deregistered.";
        MwAlloc, "mw_alloc", Counter, Count, ["DCNT_IA_RMR_CREATE"], "Memory windows allocated.";
        MwFree, "mw_free", Counter, Count, ["DCNT_IA_RMR_FREE"], "Memory windows freed.";
        CqCreate, "cq_create", Counter, Count, ["DCNT_IA_EVD_CREATE"], "Completion queues created.";
        CqDestroy, "cq_destroy", Counter, Count, ["DCNT_IA_EVD_FREE"], "Completion queues destroyed.";
        QpCreate, "qp_create", Counter, Count, ["DCNT_IA_EP_CREATE"], "Queue pairs created.";
        QpDestroy, "qp_destroy", Counter, Count, ["DCNT_IA_EP_FREE"], "Queue pairs destroyed.";
        SrqCreate, "srq_create", Counter, Count, ["DCNT_IA_SRQ_CREATE"], "Shared receive queues created.";
        SrqDestroy, "srq_destroy", Counter, Count, ["DCNT_IA_SRQ_FREE"], "Shared receive queues destroyed.";
        AhCreate, "ah_create", Counter, Count, [], "Address handles created.";
        AhDestroy, "ah_destroy", Counter, Count, [], "Address handles destroyed.";
        CallsFailed, "calls_failed", Counter, Count, [], "Control calls that failed. Each is an event, with its errno.";
        PdLive, "pd_live", Level, Count, [], "Protection domains that exist.";
        CqLive, "cq_live", Level, Count, [], "Completion queues that exist.";
        QpLive, "qp_live", Level, Count, [], "Queue pairs that exist.";
        SrqLive, "srq_live", Level, Count, [], "Shared receive queues that exist.";
        MrLive, "mr_live", Level, Count, [], "Memory regions that exist.";
        MrLiveBytes, "mr_live_bytes", Level, Bytes, [], "Bytes in the regions that exist.";
        Listen, "listen", Counter, Count, ["DCNT_IA_PSP_CREATE"], "Listeners started on a chosen port. One on a wildcard address counts on every device.";
        ListenAny, "listen_any", Counter, Count, ["DCNT_IA_PSP_CREATE_ANY"], "Listeners started on a port that the kernel picked.";
        ListenFree, "listen_free", Counter, Count, ["DCNT_IA_PSP_FREE"], "Listeners destroyed, by the program or by its exit.";
        ConnRequests, "conn_requests", Counter, Count, ["DCNT_IA_SP_CR"], "Requests that reached a listener, for a connection or for a datagram address.";
        ConnAccepted, "conn_accepted", Counter, Count, ["DCNT_IA_SP_CR_ACCEPTED"], "Those that were accepted.";
        ConnRejected, "conn_rejected", Counter, Count, ["DCNT_IA_SP_CR_REJECTED"], "Those that were rejected, or destroyed without an answer.";
        CmListen, "cm_listen", Counter, Count, ["DCNT_IA_CM_LISTEN"], "Listeners started, on a port of either kind.";
        CmReqTx, "cm_req_tx", Counter, Count, ["DCNT_IA_CM_REQ_TX"], "Connection requests sent. Like every message, one that is sent again counts once.";
        CmReqRx, "cm_req_rx", Counter, Count, ["DCNT_IA_CM_REQ_RX"], "Connection requests received.";
        CmRepTx, "cm_rep_tx", Counter, Count, ["DCNT_IA_CM_REP_TX"], "Connection replies sent.";
        CmRepRx, "cm_rep_rx", Counter, Count, ["DCNT_IA_CM_REP_RX"], "Connection replies received.";
        CmRtuTx, "cm_rtu_tx", Counter, Count, ["DCNT_IA_CM_RTU_TX"], "Ready-to-use messages sent.";
        CmRtuRx, "cm_rtu_rx", Counter, Count, ["DCNT_IA_CM_RTU_RX"], "Ready-to-use messages received.";
        CmUserRejTx, "cm_user_rej_tx", Counter, Count, ["DCNT_IA_CM_USER_REJ_TX"], "Rejects sent on the program's behalf (reason 28).";
        CmUserRejRx, "cm_user_rej_rx", Counter, Count, ["DCNT_IA_CM_USER_REJ_RX"], "Rejects received from the peer's program (reason 28).";
        CmActiveEst, "cm_active_est", Counter, Count, ["DCNT_IA_CM_ACTIVE_EST"], "Connections established that this side asked for.";
        CmPassiveEst, "cm_passive_est", Counter, Count, ["DCNT_IA_CM_PASSIVE_EST"], "Connections established that this side accepted.";
        CmAhReqTx, "cm_ah_req_tx", Counter, Count, ["DCNT_IA_CM_AH_REQ_TX"], "Requests for a datagram address (SIDR) sent.";
        CmAhReqRx, "cm_ah_req_rx", Counter, Count, ["DCNT_IA_CM_AH_REQ_RX"], "Requests for a datagram address received.";
        CmAhResolved, "cm_ah_resolved", Counter, Count, ["DCNT_IA_CM_AH_RESOLVED"], "Such requests that were granted, by this side or to it.";
        CmDreqTx, "cm_dreq_tx", Counter, Count, ["DCNT_IA_CM_DREQ_TX"], "Disconnect requests sent.";
        CmDreqRx, "cm_dreq_rx", Counter, Count, ["DCNT_IA_CM_DREQ_RX"], "Disconnect requests received.";
        CmDrepTx, "cm_drep_tx", Counter, Count, ["DCNT_IA_CM_DREP_TX"], "Disconnect replies sent.";
        CmDrepRx, "cm_drep_rx", Counter, Count, ["DCNT_IA_CM_DREP_RX"], "Disconnect replies received.";
        CmMraTx, "cm_mra_tx", Counter, Count, ["DCNT_IA_CM_MRA_TX"], "Requests for more time sent, because the program was slow to answer.";
        CmMraRx, "cm_mra_rx", Counter, Count, ["DCNT_IA_CM_MRA_RX"], "Requests for more time received.";
        CmErr, "cm_err", Counter, Count, ["DCNT_IA_CM_ERR"], "Failures other than a reject: no address, no route, no answer, or a local error.";
        CmErrReqFullq, "cm_err_req_fullq", Counter, Count, ["DCNT_IA_CM_ERR_REQ_FULLQ"], "Requests dropped because the listener's backlog was full.";
        CmErrRefused, "cm_err_refused", Counter, Count, ["DCNT_IA_CM_ERR_REFUSED"], "Requests refused because nobody listens at the peer's port.";
        CmErrReset, "cm_err_reset", Counter, Count, ["DCNT_IA_CM_ERR_RESET"], "Connections that the peer gave up during set-up, or rejected as stale (reasons 4 and 10).";
        CmErrTimeout, "cm_err_timeout", Counter, Count, ["DCNT_IA_CM_ERR_TIMEOUT"], "Messages and address lookups that were never answered.";
        CmErrRejTx, "cm_err_rej_tx", Counter, Count, ["DCNT_IA_CM_ERR_REJ_TX"], "Rejects sent for any reason but 28.";
        CmErrRejRx, "cm_err_rej_rx", Counter, Count, ["DCNT_IA_CM_ERR_REJ_RX"], "Rejects received for any reason but 28.";
        CmErrUnexpected, "cm_err_unexpected", Counter, Count, ["DCNT_IA_CM_ERR_UNEXPECTED"], "Rejects, disconnect requests and requests for more time that did not fit their connection's state.";
        AsyncErrors, "async_errors", Counter, Count, ["DCNT_IA_ASYNC_ERROR"], "Asynchronous errors of a port, the device or an SRQ, whether or not the program reads them.";
        AsyncQpErrors, "async_qp_errors", Counter, Count, ["DCNT_IA_ASYNC_QP_ERROR"], "Asynchronous errors of a QP.", NeedsHardware("Soft-RoCE raises none.");
        AsyncCqErrors, "async_cq_errors", Counter, Count, ["DCNT_IA_ASYNC_CQ_ERROR"], "Asynchronous errors of a CQ: overruns.";
        RspCreate, "rsp_create", Counter, Count, ["DCNT_IA_RSP_CREATE"], "Reserved listeners started.", Unobservable("To the kernel they are ordinary listeners, and count under listen.");
        RspFree, "rsp_free", Counter, Count, ["DCNT_IA_RSP_FREE"], "Reserved listeners destroyed.", Unobservable("To the kernel they are ordinary listeners, and count under listen_free.");
        CmReqFullqPoll, "cm_req_fullq_poll", Counter, Count, ["DCNT_IA_CM_REQ_FULLQ_POLL"], "Polls for room to send a connection message.", Unobservable("Only uDAPL's own connection manager polls; the kernel's queues its messages.");
    }
}

impl IaCounter {
    /// The levels of the objects that exist.
    pub const LIVE: [Self; 6] =
        [Self::PdLive, Self::CqLive, Self::QpLive, Self::SrqLive, Self::MrLive, Self::MrLiveBytes];
}
