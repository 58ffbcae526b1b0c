//! The counters of completion queues.

counters! {
    /// The counters of a completion queue.
    EvdCounter in Evd {
        Polls, "polls", Counter, Count, ["DCNT_EVD_DEQUEUE", "DCNT_EVD_DEQUEUE_POLL"], "Calls of ibv_poll_cq and ibv_start_poll.";
        PollsFound, "polls_found", Counter, Count, ["DCNT_EVD_DEQUEUE_FOUND"], "Polls that returned something.";
        PollsEmpty, "polls_empty", Counter, Count, ["DCNT_EVD_DEQUEUE_NOT_FOUND"], "Polls that returned nothing.";
        PollsFailed, "polls_failed", Counter, Count, [], "Polls that returned an error.";
        Completions, "completions", Counter, Count, ["DCNT_EVD_DEQUEUE_POLL_FOUND"], "Completions returned, of any status.";
        CompletionErrors, "completion_errors", Counter, Count, [], "Those with an error other than a flush.";
        Flushes, "flushes", Counter, Count, [], "Those that were flushes.";
        Arms, "arms", Counter, Count, ["DCNT_EVD_WAIT_NOTIFY"], "Calls of ibv_req_notify_cq.";
        Waits, "waits", Counter, Count, ["DCNT_EVD_WAIT"], "Calls of ibv_get_cq_event that ended with this CQ's event.";
        WaitsBlocked, "waits_blocked", Counter, Count, ["DCNT_EVD_WAIT_BLOCKED"], "Those that had to sleep.";
        Events, "events", Counter, Count, ["DCNT_EVD_DTO_CALLBACK"], "Completion events delivered to the program.";
        CmEvents, "cm_events", Counter, Count, ["DCNT_EVD_CONN_CALLBACK"], "Connection events for the QPs that use this CQ.";
        Unpolled, "unpolled", Level, Count, [], "Completions that the card has written and the program has not polled.";
    }
}
