from tests.harness import inside


def test_a_renewal_that_reports_late_does_not_hide_an_abort(store, clock):
    id = store.submissions.admit("chat", "go").id
    attempt = store.submissions.claim("worker")
    # The heartbeat's two steps, with the handler's own renewal between them.
    inner = inside.execution(attempt)
    earlier = inside.write(store, inner.renewal)
    store.submissions.abort(id)
    clock.advance(seconds=1)
    attempt.renew()
    inner.renewed(earlier)
    assert inner.state.reason_to_stop(clock()) == "The submission was aborted."
    assert attempt.abort_requested
    assert attempt.submission == store.submissions.get(id)
