// A stage of one phase block.
//
// Terms with the same pattern add up to one angle for each thread, and so need just one sine and
// cosine. They are sorted by pattern: first none, then the single bits, and then the rest.
#pragma once
#include "stages.cuh"

struct TermPlace {
  unsigned short local;  // its mask on positions in the tile
  unsigned char number;  // within its block, before sorting
  unsigned char last;  // the last term with the same pattern
};

struct alignas(16) Term {
  Index mask;
  int parameter;
  TermPlace place;
};

// A term in the table.
struct alignas(16) TileTerm {
  Real phase;
  TermPlace place;
  int negated;  // whether its mask reads 1 from the base of the current tile

  __device__ int sign_bit(int position) const { return negated ^ __popc(place.local & position); }
};

template <bool BACKWARD>
__device__ inline void copy_terms(const Pass &pass, const Term *terms, const Real *parameters) {
  for (int t = thread(); t < pass.terms; t += blockDim.x) {
    const Term term = terms[pass.first_term + t];
    const Real phase = negated_if(BACKWARD, parameters[term.parameter]);
    table_at<TileTerm>(pass.terms_at)[t] = {phase, term.place};
  }
}

__device__ inline void sign_terms(const Pass &pass, const Term *terms, Index base) {
  for (int t = thread(); t < pass.terms; t += blockDim.x)
    table_at<TileTerm>(pass.terms_at)[t].negated = reads_one(terms[pass.first_term + t].mask, base);
}

__device__ inline void sin_cos_pi(float x, float *sin, float *cos) { sincospif(x, sin, cos); }
__device__ inline void sin_cos_pi(double x, double *sin, double *cos) { sincospi(x, sin, cos); }

// The terms of a stage, one pattern at a time.
class Patterns {
 public:
  __device__ Patterns(const Stage &stage, const Pass &pass)
      : terms_(table_at<TileTerm>(stage.numbers_at)), last_(stage.last), shift_(pass.thread_bits) {}

  __device__ bool done() const { return first_ > last_; }
  __device__ int pattern() const { return terms_[first_].place.local >> shift_; }

  // The factor of this thread's first amplitude. Moves on to the next pattern.
  __device__ Complex take_factor() {
    const int own = thread(), end = terms_[first_].place.last + 1;
    Real sum = 0;
#pragma unroll 4
    for (; first_ < end; first_++) {
      const TileTerm term = terms_[first_];
      sum += negated_if(term.sign_bit(own), term.phase);
    }
    Complex factor;
    sin_cos_pi(sum, &factor.im, &factor.re);
    return factor;
  }

  // A term's overlap is one entry of the Walsh-Hadamard transform of Im(conj(λ) ψ). `value` is the
  // pattern's entry over this thread's amplitudes. Moves on to the next pattern.
  __device__ void take_overlaps(Real value, int first_overlap, const StageContext &context) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
      value = negated_if(lane() / distance, value) + __shfl_xor_sync(ALL_LANES, value, distance);
    const int last = terms_[first_].place.last;
#pragma unroll 1
    for (; first_ <= last; first_ += WARP) {
      const TileTerm term = terms_[min(first_ + lane(), last)];
      const Real entry = __shfl_sync(ALL_LANES, value, term.place.local % WARP);
      const Real overlap = negated_if(term.sign_bit(thread() & -WARP), entry);
      if (first_ + lane() <= last) context.add(first_overlap + term.place.number, overlap);
    }
    first_ = last + 1;
  }

 private:
  const TileTerm *terms_;
  int first_ = 0, last_, shift_;
};

// Each single bit doubles the factors that are known. Other patterns multiply all of them.
__device__ inline void phase_factors(Patterns terms, Complex (&factors)[PER_THREAD]) {
  factors[0] = terms.pattern() == 0 ? terms.take_factor() : Complex{1, 0};
#pragma unroll
  for (int side = 1; side < PER_THREAD; side *= 2) {
    const bool occurs = !terms.done() && terms.pattern() == side;
    const Complex f = occurs ? terms.take_factor() : Complex{1, 0};
#pragma unroll
    for (int k = 0; k < PER_THREAD / 2; k++) {
      if (k >= side) continue;
      const Complex old = factors[k], part = {old.re * f.re, old.im * f.re};
      factors[k] = {fma(-old.im, f.im, part.re), fma(old.re, f.im, part.im)};
      factors[k | side] = {fma(old.im, f.im, part.re), fma(-old.re, f.im, part.im)};
    }
  }
  while (!terms.done()) {
    const int pattern = terms.pattern();
    const Complex f = terms.take_factor();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      factors[k] = factors[k] * Complex{f.re, sign_of(pattern, k) * f.im};
  }
}

template <bool BACKWARD>
__device__ inline void phase_stage(const Stage &stage, const Places &own,
                                   const StageContext &context) {
  Complex factors[PER_THREAD];
  phase_factors(Patterns(stage, own.pass), factors);
  Real products[PER_THREAD];
  // The compiler cannot move a load ahead of a store, so each amplitude is read some steps early.
  constexpr int LEAD = 4;
  Complex x[PER_THREAD], l[PER_THREAD];
#pragma unroll
  for (int k = -LEAD; k < PER_THREAD; k++) {
    if (k + LEAD < PER_THREAD) {
      x[k + LEAD] = context.psi[own.slot(k + LEAD)];
      if (BACKWARD) l[k + LEAD] = context.lambda[own.slot(k + LEAD)];
    }
    if (k < 0) continue;
    context.psi[own.slot(k)] = factors[k] * x[k];
    if (!BACKWARD) continue;
    context.lambda[own.slot(k)] = factors[k] * l[k];
    products[k] = add_imaginary_overlap(0, l[k], x[k]);
  }
  if (!BACKWARD || stage.overlaps[0] == UNMEASURED) return;
  for (Patterns terms(stage, own.pass); !terms.done();) {
    const int pattern = terms.pattern();
    Real value = 0;
#pragma unroll
    for (int high = 0; high < PER_THREAD; high += 4) {
      Real part = products[high];
#pragma unroll
      for (int low = 1; low < 4; low++)
        part = fma(sign_of(pattern, low), products[high + low], part);
      value = fma(sign_of(pattern, high), part, value);
    }
    terms.take_overlaps(value, stage.overlaps[0], context);
  }
}
