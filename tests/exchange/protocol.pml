/* The signalling and slot reuse of the window transports: three ranks, and any legal sequence of
 * calls, of any length. Memory is sequentially consistent here; on a real machine the release and
 * acquire around each signal make it so.
 *
 * A slot holds the epoch that filled it, or EMPTY once its reader is done. So a put into a slot
 * that is not EMPTY overwrites before a read, and a get of another epoch is a stale read.
 * A deadlock is an invalid end state.
 *
 * Each of NO_RELEASE, ONE_SIGNAL_SET and EARLY_SIGNAL removes a safeguard, and must fail.
 */
#define RANKS 3
#define WRAP 4 /* of the epoch number: 2^32 in the code */
#define EMPTY WRAP
#ifdef ONE_SIGNAL_SET
#define SET(epoch) 0
#else
#define SET(epoch) (epoch % 2)
#endif

/* A combine pushes in exact mode, and pulls in reduced mode and in the rank layout. */
mtype = { DISPATCH_EXPERT, DISPATCH_RANK, PUSH, PULL };

typedef Words { byte by[RANKS] = EMPTY };
typedef Window {
  Words signals[2];
  Words releases;
  Words rows;
  Words returns; /* pushed by a peer, or left for a peer to pull: the same memory */
};
Window window[RANKS];

/* All ranks make the same calls. The first to reach an epoch chooses, and the last forgets. */
mtype calls[WRAP];
byte callers[WRAP];

#define ALL(words) (words.by[0] == epoch && words.by[1] == epoch && words.by[2] == epoch)
#define DISPATCHED (call == DISPATCH_EXPERT || call == DISPATCH_RANK)
#define FOR_EACH_PEER(action) peer = 0; do :: d_step { peer < RANKS; action; peer++ } \
                                           :: d_step { peer == RANKS; peer = 0 }; break od; skip
#define PUT(slot) assert(slot == EMPTY); slot = epoch
#define GET(slot) assert(slot == epoch); slot = EMPTY
#define SIGNAL FOR_EACH_PEER(window[peer].signals[SET(epoch)].by[_pid] = epoch)

active [RANKS] proctype rank() {
  byte epoch = WRAP - 2, peer;
  mtype call = PULL;
  bool uncombined;

  do
  :: atomic {
       uncombined = DISPATCHED;
       if
       :: callers[epoch] == 0 -> calls[epoch] = DISPATCH_EXPERT
       :: callers[epoch] == 0 -> calls[epoch] = DISPATCH_RANK
       :: callers[epoch] == 0 && call == DISPATCH_EXPERT -> calls[epoch] = PUSH
       :: callers[epoch] == 0 && DISPATCHED -> calls[epoch] = PULL
       :: else
       fi;
       call = calls[epoch];
       callers[epoch] = (callers[epoch] + 1) % RANKS;
       if :: callers[epoch] == 0 -> calls[epoch] = 0 :: else fi
     };

#ifndef NO_RELEASE
     if
     :: DISPATCHED && uncombined ->
        FOR_EACH_PEER(window[peer].releases.by[_pid] = epoch);
        /* Releases carry 64 bits, so one that has been seen never matches again. */
        d_step {
          ALL(window[_pid].releases);
          for (peer : 0 .. RANKS - 1) { window[_pid].releases.by[peer] = EMPTY };
          peer = 0
        }
     :: else
     fi;
#endif
     uncombined = false;

#ifdef EARLY_SIGNAL
     SIGNAL;
#endif
     if
     :: DISPATCHED -> FOR_EACH_PEER(PUT(window[peer].rows.by[_pid]))
     :: call == PUSH -> FOR_EACH_PEER(PUT(window[peer].returns.by[_pid]))
     :: call == PULL -> FOR_EACH_PEER(PUT(window[_pid].returns.by[peer]))
     fi;
#ifndef EARLY_SIGNAL
     SIGNAL;
#endif

     ALL(window[_pid].signals[SET(epoch)]);

     if
     :: call == DISPATCH_RANK -> /* from now on the caller may write into `got.y` */
        FOR_EACH_PEER(assert(window[_pid].returns.by[peer] == EMPTY); GET(window[_pid].rows.by[peer]))
     :: call == DISPATCH_EXPERT -> FOR_EACH_PEER(GET(window[_pid].rows.by[peer]))
     :: call == PUSH -> FOR_EACH_PEER(GET(window[_pid].returns.by[peer]))
     :: call == PULL -> FOR_EACH_PEER(GET(window[peer].returns.by[_pid]))
     fi;
     epoch = (epoch + 1) % WRAP
  od
}
