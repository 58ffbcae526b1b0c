//! The counters of one process's use of one device.

counters! {
    /// The counters of an IA. Those up to `MrLiveBytes` come from the calls of the control path.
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
    }
}
