/* Excluding ranks: three ranks rebalance a layer and serve a round, give some up, and serve again.
 *
 * Any wait may time out at any moment. So a rank that is given up may be dead, or go on from any
 * statement at any later time. protocol.pml has the slots and signals of rounds that succeed.
 *
 * Each rank has one token. Its result is pushed into the owner's window by the rank that serves it,
 * which depends on the members and on the placement. A result must come from the rank that its owner
 * expects, and from the same windows.
 *
 * Each of SAME_WINDOWS, OWN_VERDICT, ONE_POLL and NO_CATCH_UP removes a safeguard, and must fail.
 */
#define RANKS 3
#ifndef ATTEMPTS
#define ATTEMPTS 1 /* to exclude */
#endif
#define ME (1 << _pid)
#define HAS(ranks, rank) ((ranks) >> (rank) & 1)

/* Epochs. Windows after the first start at DISPATCH. */
#define DELIVERED 1 /* the last handshake of a rebalance */
#define DISPATCH 2
#define COMBINE 3

/* A rank signals all ranks in one step, but each may see that or time out before it. */
typedef Windows { byte signal[RANKS]; byte returns[RANKS]; byte opened; byte members };
Windows windows[ATTEMPTS + 1];
#ifdef SAME_WINDOWS
#define RETURNS(owner) windows[0].returns[owner]
#else
#define RETURNS(owner) windows[attempt].returns[owner]
#endif

/* What the log holds of a poll: who has answered, who said yes, and the first verdict. */
typedef Poll { byte answered; byte yes; byte verdict };
Poll polls[2 * ATTEMPTS];

#define AFTER(rank, steps) ((rank + steps) % RANKS)
#define SERVER(owner) \
  (HAS(members, AFTER(owner, 1 + moved)) -> AFTER(owner, 1 + moved) : \
   (HAS(members, AFTER(owner, 2 - moved)) -> AFTER(owner, 2 - moved) : owner))
#define RESULT(server) (1 + attempt * RANKS + server)
#define PUSH(owner) \
  atomic { if :: HAS(members, owner) && SERVER(owner) == _pid -> RETURNS(owner) = RESULT(_pid) \
              :: else fi }
#define SIGNALLED(rank, epoch) (!HAS(members, rank) || windows[attempt].signal[rank] >= epoch)
#define HANDSHAKE(epoch) \
  windows[attempt].signal[_pid] = epoch; \
  if :: SIGNALLED(0, epoch) && SIGNALLED(1, epoch) && SIGNALLED(2, epoch) :: goto failed fi

#ifdef OWN_VERDICT
#define OPEN(number) true
#else
#define OPEN(number) !polls[number].verdict
#endif

/* A verdict may leave out any rank that has answered. That covers every rule for choosing one, and
 * a verdict that is posted long after its rank has read the answers. */
inline poll(number, answer) {
  d_step {
    if
    :: OPEN(number) ->
       polls[number].answered = polls[number].answered | ME;
       polls[number].yes = polls[number].yes | answer << _pid
    :: else
    fi
  };
  atomic {
    if
    :: OPEN(number) ->
       members = polls[number].answered;
       if :: members = members & ~(1 << AFTER(_pid, 1)) :: skip fi;
       if :: members = members & ~(1 << AFTER(_pid, 2)) :: skip fi;
       polls[number].verdict = members;
       polls[number].answered = members;
       polls[number].yes = polls[number].yes & members
    :: else -> members = polls[number].verdict
    fi;
    if :: !HAS(members, _pid) -> goto excluded :: else fi
  }
}

active [RANKS] proctype rank() {
  byte members = 7, attempt;
  bool moved, fetched, ready;

  if :: fetched = true :: goto failed fi;
  HANDSHAKE(DELIVERED);
  d_step { moved = true; fetched = false };

serve:
  HANDSHAKE(DISPATCH);
  PUSH(0); PUSH(1); PUSH(2);
  HANDSHAKE(COMBINE);
  assert(RETURNS(_pid) == RESULT(SERVER(_pid)));

failed: /* or the next round does, or this rank calls `exclude` unasked */
  if :: attempt == ATTEMPTS -> goto excluded :: else fi;
#define JOIN (2 * attempt - 2)
#define READY (2 * attempt - 1)
  attempt++;
  poll(JOIN, moved);
  if :: d_step { windows[attempt].opened = windows[attempt].opened | ME; ready = true } :: skip fi;
#ifndef ONE_POLL
  poll(READY, ready);
  if :: polls[READY].yes != polls[JOIN].verdict -> ready = false; goto failed :: else fi;
#endif
  atomic {
    assert((windows[attempt].opened & members) == members);
    if :: !windows[attempt].members -> windows[attempt].members = members :: else fi;
    assert(windows[attempt].members == members);
#ifndef NO_CATCH_UP
    if :: !moved && polls[JOIN].yes -> assert(fetched); moved = true :: else fi;
#endif
    fetched = false; ready = false
  };
  goto serve;

excluded:
  atomic { members = 0; attempt = 0; moved = false; fetched = false; ready = false }
}
