/* The signalling and slot reuse of the window transports: three ranks, and any legal sequence of
 * calls, of any length. Memory is sequentially consistent here; on a real machine the release and
 * acquire around each signal make it so.
 *
 * A slot holds the epoch that filled it, or EMPTY once its reader is done. So a put into a slot
 * that is not EMPTY overwrites before a read, and a get of another epoch is a stale read.
 * A deadlock is an invalid end state.
 *
 * FUSED adds a layer's round, in which each rank takes the staged path, the fused one, or the fused
 * one with its rows in waves. `rows` then stands for the pairs' lists, and `late` for the rows.
 * With REDUCED its results stay with the experts, and its combine reads the lists again.
 *
 * Each of NO_RELEASE, ONE_SIGNAL_SET, EARLY_SIGNAL and NO_WAVE_WAIT removes a safeguard, and must
 * fail.
 */
#ifdef FUSED
#define RANKS 2
#else
#define RANKS 3
#endif
#define WRAP 4 /* of the epoch number: 2^32 in the code */
#define EMPTY WRAP
#ifdef ONE_SIGNAL_SET
#define SET(epoch) 0
#else
#define SET(epoch) (epoch % 2)
#endif

/* A combine pushes in exact mode, and pulls in reduced mode and in the rank layout. */
mtype = { DISPATCH_EXPERT, DISPATCH_RANK, ROUND, PUSH, PULL };

typedef Words { byte by[RANKS] = EMPTY };
typedef Window {
  Words signals[2];
  Words releases;
  Words rows;
  Words returns; /* pushed by a peer, or left for a peer to pull: the same memory */
#ifdef FUSED
  Words late;
  Words wave_signals[2];
  bool in_waves[RANKS]; /* said by the source's signal */
  bool has_rows[RANKS]; /* said by its lists */
#endif
};
Window window[RANKS];

/* All ranks make the same calls. The first to reach an epoch chooses, and the last forgets. */
mtype calls[WRAP];
byte callers[WRAP];

#define ALL(words) (words.by[0] == epoch && words.by[1] == epoch && words.by[RANKS - 1] == epoch)
#define DISPATCHED (call == DISPATCH_EXPERT || call == DISPATCH_RANK || call == ROUND)
#define FOR_EACH_PEER(action) peer = 0; do :: d_step { peer < RANKS; action; peer++ } \
                                           :: d_step { peer == RANKS; peer = 0 }; break od; skip
#define PUT(slot) assert(slot == EMPTY); slot = epoch
#define GET(slot) assert(slot == epoch); slot = EMPTY
#define SIGNAL FOR_EACH_PEER(window[peer].signals[SET(epoch)].by[_pid] = epoch)

#ifdef FUSED
#define PUT_LATE(peer) \
  if :: window[peer].has_rows[_pid] -> PUT(window[peer].late.by[_pid]) :: else fi
#define GET_LATE(source) \
  if :: window[_pid].has_rows[source] -> GET(window[_pid].late.by[source]) :: else fi
#ifdef REDUCED
#define PUT_FOR_COMBINE(slot) skip
#define READ_LIST(slot) assert(slot == epoch)
#define READ_LIST_AGAIN(slot) assert(slot == (epoch + WRAP - 1) % WRAP); slot = EMPTY
#else
#define PUT_FOR_COMBINE(slot) assert(slot == EMPTY); slot = (epoch + 1) % WRAP
#define READ_LIST(slot) GET(slot)
#endif
#define LANDED(source) (!window[_pid].in_waves[source] || \
                        window[_pid].wave_signals[SET(epoch)].by[source] == epoch)
#ifdef NO_WAVE_WAIT
#define MAY_SERVE(source) true
#else
/* A staged rank waits for every signal, and a fused one only for those of rows that it needs. */
#define MAY_SERVE(source) (LANDED(source) || (fused && !window[_pid].has_rows[source]))
#endif
#define SERVE(source) \
  d_step { GET_LATE(source); served = served | 1 << source }; \
  if :: fused -> PUT_FOR_COMBINE(window[source].returns.by[_pid]) :: else fi

inline send_lists() {
  if :: fused = false :: fused = true :: fused = true; unsent = RANKS fi;
  for (peer : 0 .. RANKS - 1) {
    atomic {
      PUT(window[peer].rows.by[_pid]);
      window[peer].in_waves[_pid] = unsent > 0;
      if :: window[peer].has_rows[_pid] = true :: window[peer].has_rows[_pid] = false fi;
      if :: unsent == 0 -> PUT_LATE(peer) :: else fi
    }
  };
  peer = 0
}

/* The waves' kernel and the experts' run side by side. The combine follows when both have ended. */
inline serve_beside_waves() {
  do
  :: unsent > 0 ->
     unsent--; PUT_LATE(unsent); window[unsent].wave_signals[SET(epoch)].by[_pid] = epoch
  :: d_step { !listed && ALL(window[_pid].signals[SET(epoch)]);
              READ_LIST(window[_pid].rows.by[0]); READ_LIST(window[_pid].rows.by[1]);
              listed = true }
  :: listed && !(served & 1) && MAY_SERVE(0) -> SERVE(0)
  :: listed && !(served & 2) && MAY_SERVE(1) -> SERVE(1)
  :: d_step { unsent == 0 && served == 3; served = 0; listed = false }; break
  od; skip
}
#endif

active [RANKS] proctype rank() {
  byte epoch = WRAP - 2, peer;
  mtype call = PULL;
  bool uncombined, fused;
#ifdef FUSED
  bool listed;
  byte unsent, served;
#endif
#ifdef REDUCED
  bool after_round;
#endif

  do
  :: atomic {
       uncombined = DISPATCHED;
#ifdef REDUCED
       after_round = call == ROUND;
#endif
       if
       :: callers[epoch] == 0 && call != ROUND -> calls[epoch] = DISPATCH_EXPERT
       :: callers[epoch] == 0 && call != ROUND -> calls[epoch] = DISPATCH_RANK
#ifdef FUSED
       :: callers[epoch] == 0 && call != ROUND -> calls[epoch] = ROUND
#endif
#ifdef REDUCED
       :: callers[epoch] == 0 && DISPATCHED -> calls[epoch] = PULL
#else
       :: callers[epoch] == 0 && DISPATCHED && call != DISPATCH_RANK -> calls[epoch] = PUSH
       :: callers[epoch] == 0 && DISPATCHED && call != ROUND -> calls[epoch] = PULL
#endif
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
#ifdef FUSED
     /* A wave's signal carries 64 bits too, so one from an earlier epoch never matches. */
     d_step { window[0].wave_signals[SET(epoch)].by[_pid] = EMPTY;
              window[1].wave_signals[SET(epoch)].by[_pid] = EMPTY };
#endif

#ifdef EARLY_SIGNAL
     SIGNAL;
#endif
#ifdef REDUCED
     if
     :: after_round -> FOR_EACH_PEER(READ_LIST_AGAIN(window[_pid].rows.by[peer])); fused = false
     :: else
     fi;
#endif
     if
#ifdef FUSED
     :: call == ROUND -> send_lists()
#endif
#ifndef REDUCED
#ifdef FUSED
     :: call == PUSH && fused -> fused = false /* its experts have put the rows */
#endif
     :: call == PUSH && !fused -> FOR_EACH_PEER(PUT(window[peer].returns.by[_pid]))
#endif
     :: DISPATCHED && call != ROUND -> FOR_EACH_PEER(PUT(window[peer].rows.by[_pid]))
     :: call == PULL -> FOR_EACH_PEER(PUT(window[_pid].returns.by[peer]))
     fi;
#ifndef EARLY_SIGNAL
     SIGNAL;
#endif

     call == ROUND || ALL(window[_pid].signals[SET(epoch)]);

     if
#ifdef FUSED
     :: call == ROUND -> serve_beside_waves()
#endif
     :: call == DISPATCH_RANK -> /* from now on the caller may write into `got.y` */
        FOR_EACH_PEER(assert(window[_pid].returns.by[peer] == EMPTY); GET(window[_pid].rows.by[peer]))
     :: call == DISPATCH_EXPERT -> FOR_EACH_PEER(GET(window[_pid].rows.by[peer]))
#ifndef REDUCED
     :: call == PUSH -> FOR_EACH_PEER(GET(window[_pid].returns.by[peer]))
#endif
     :: call == PULL -> FOR_EACH_PEER(GET(window[peer].returns.by[_pid]))
     fi;
     epoch = (epoch + 1) % WRAP
  od
}
