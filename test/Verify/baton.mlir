// The baton must leave the consumer's warpgroups an order in which to run.
// RUN: gemm-opt --pipe-verify-rings %s --split-input-file --verify-diagnostics -o /dev/null

func.func @right() attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.role threads 256 {
    pipe.baton.pass first
    pipe.baton.take
    pipe.baton.pass
    pipe.baton.take last
  }
  return
}

// -----

func.func @nobody_begins() attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.role threads 256 {
    // expected-error @below {{must give the first warpgroup the baton}}
    pipe.baton.take
    pipe.baton.pass
    pipe.baton.take last
  }
  return
}

// -----

func.func @barrier_under_the_baton() attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.role threads 256 {
    pipe.baton.pass first
    // expected-error @below {{possible deadlock: the baton must be passed in the block that takes it}}
    pipe.baton.take
    // expected-note @below {{this comes first}}
    pipe.barrier
    pipe.baton.pass
    pipe.baton.take last
  }
  return
}

// -----

func.func @nobody_ends() attributes {tile.schedule = #tile.schedule<warpgroups = 2>} {
  pipe.role threads 256 {
    pipe.baton.pass first
    pipe.baton.take
    // expected-error @below {{must end the baton's round}}
    pipe.baton.pass
  }
  return
}
