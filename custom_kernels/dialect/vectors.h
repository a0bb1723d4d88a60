// MSL's vector types. The translator rewrites `v.zy` as `v.swizzle(2, 1)`, or `v.part(2, 1)` if assigned to.
#pragma once

namespace msl::detail {

template <class T, int N, bool Packed = false> struct Vector;

template <class T> struct Traits {
  using Element = T;
  static constexpr int width = 1;
};
template <class T, int N, bool Packed> struct Traits<Vector<T, N, Packed>> {
  using Element = T;
  static constexpr int width = N;
};

template <class T> using Element = typename Traits<T>::Element;
template <class T> constexpr int width = Traits<T>::width;
template <class T, int N> using Shaped = conditional_t<N == 1, T, Vector<T, N>>;

template <class A, class... Rest>
constexpr int widest() {
  if constexpr (sizeof...(Rest) == 0 || width<A> > 1) return width<A>;
  else return widest<Rest...>();
}

// Element i of a vector. A scalar stands for all of its elements.
template <class A>
MSL_INLINE constexpr Element<A> element(A a, int i) {
  if constexpr (width<A> > 1) return a[i];
  else return a;
}

// Element I of the arguments laid end to end, or the last one if they are fewer.
template <class T, int I, class A, class... Rest>
MSL_INLINE constexpr T nth(A a, Rest... rest) {
  if constexpr (I < width<A> || sizeof...(Rest) == 0) return T(element(a, I < width<A> ? I : width<A> - 1));
  else return nth<T, I - width<A>>(rest...);
}

template <class T, int N> struct Fields;

template <class T> struct Fields<T, 2> {
  union { T x, r; };
  union { T y, g; };
  Fields() = default;
  MSL_INLINE constexpr Fields(T x, T y, T, T) : x(x), y(y) {}
  MSL_INLINE constexpr auto& operator[](int i) { return i == 0 ? x : y; }
  MSL_INLINE constexpr T operator[](int i) const { return i == 0 ? x : y; }
};

template <class T> struct Fields<T, 3> {
  union { T x, r; };
  union { T y, g; };
  union { T z, b; };
  Fields() = default;
  MSL_INLINE constexpr Fields(T x, T y, T z, T) : x(x), y(y), z(z) {}
  MSL_INLINE constexpr auto& operator[](int i) { return i == 0 ? x : i == 1 ? y : z; }
  MSL_INLINE constexpr T operator[](int i) const { return i == 0 ? x : i == 1 ? y : z; }
};

template <class T> struct Fields<T, 4> {
  union { T x, r; };
  union { T y, g; };
  union { T z, b; };
  union { T w, a; };
  Fields() = default;
  MSL_INLINE constexpr Fields(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  MSL_INLINE constexpr auto& operator[](int i) { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
  MSL_INLINE constexpr T operator[](int i) const { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
};

#define MSL_FOR_EACH_UPDATE(F) F(+) F(-) F(*) F(/) F(%) F(&) F(|) F(^) F(<<) F(>>)

// Some elements of a vector, as the target of an assignment.
template <class Whole, int N>
struct Part {
  using Value = Vector<Element<Whole>, N>;
  Whole& whole;
  int at[N];

  MSL_INLINE Value get() const {
    Value value;
    MSL_UNROLL for (int i = 0; i < N; ++i) value[i] = whole[at[i]];
    return value;
  }
  MSL_INLINE void operator=(Value value) { MSL_UNROLL for (int i = 0; i < N; ++i) whole[at[i]] = value[i]; }
#define MSL_UPDATE(op) \
  template <class B> MSL_INLINE void operator op##=(B other) { *this = get() op other; }
  MSL_FOR_EACH_UPDATE(MSL_UPDATE)
#undef MSL_UPDATE
};

// A three-element vector is as large as one of four, unless it is packed.
template <class T, int N, bool Packed>
constexpr int vector_alignment = Packed ? sizeof(T) : N == 3 ? 4 * sizeof(T) : MSL_VECTOR_ALIGNMENT(sizeof(T), N * sizeof(T));

template <class T, int N, bool Packed>
struct alignas(vector_alignment<T, N, Packed>) Vector : Fields<T, N> {
  // A scalar fills the vector and packing is free, but another element type takes a cast.
  template <class A>
  static constexpr bool implicit = scalar<A> || (width<A> == N && is_same_v<Element<A>, T>);

  Vector() = default;
  template <class A, enable_if_t<implicit<A>, int> = 0>
  MSL_INLINE constexpr Vector(A a) : Fields<T, N>(nth<T, 0>(a), nth<T, 1>(a), nth<T, 2>(a), nth<T, 3>(a)) {}
  template <class A, enable_if_t<width<A> == N && !implicit<A>, long> = 0>
  MSL_INLINE constexpr explicit Vector(A a) : Fields<T, N>(nth<T, 0>(a), nth<T, 1>(a), nth<T, 2>(a), nth<T, 3>(a)) {}
  template <class... A, enable_if_t<(sizeof...(A) > 1) && (width<A> + ... + 0) == N, int> = 0>
  MSL_INLINE constexpr Vector(A... a)
      : Fields<T, N>(nth<T, 0>(a...), nth<T, 1>(a...), nth<T, 2>(a...), nth<T, 3>(a...)) {}

  template <class... I>
  MSL_INLINE constexpr Vector<T, sizeof...(I)> swizzle(I... i) const { return {(*this)[i]...}; }
  template <class... I>
  MSL_INLINE Part<Vector, sizeof...(I)> part(I... i) { return {*this, {i...}}; }

#define MSL_UPDATE(op) \
  template <class B> MSL_INLINE constexpr Vector& operator op##=(B other) { return *this = *this op other; }
  MSL_FOR_EACH_UPDATE(MSL_UPDATE)
#undef MSL_UPDATE
};

// Returns the vector, or for N = 1 the scalar, whose element `i` is the given expression.
#define MSL_RETURN_EACH(T, N, ...)                                              \
  if constexpr (N == 1) {                                                       \
    constexpr int i = 0;                                                        \
    return T(__VA_ARGS__);                                                      \
  } else {                                                                      \
    ::msl::detail::Vector<T, N> each{};                                         \
    MSL_UNROLL for (int i = 0; i < N; ++i) each[i] = T(__VA_ARGS__);            \
    return each;                                                                \
  }

template <class A, class B>
constexpr bool vector_operands = (width<A> > 1 || width<B> > 1) && scalar<Element<A>> && scalar<Element<B>>;

#define MSL_VECTOR_OPERATOR(op, Result, any_types)                                                      \
  template <class A, class B, enable_if_t<vector_operands<A, B>, int> = 0>                              \
  MSL_INLINE constexpr auto operator op(A a, B b) {                                                     \
    using T = Element<conditional_t<(width<A> > 1), A, B>>;                                             \
    constexpr int n = widest<A, B>();                                                                   \
    static_assert(width<A> == 1 || width<B> == 1 ||                                                     \
                      (width<A> == width<B> && (any_types || is_same_v<Element<A>, Element<B>>)),       \
                  "Metal does not convert between vector types implicitly");                            \
    MSL_RETURN_EACH(Result, n, T(element(a, i)) op T(element(b, i)))                                    \
  }
MSL_VECTOR_OPERATOR(+, T, false) MSL_VECTOR_OPERATOR(-, T, false) MSL_VECTOR_OPERATOR(*, T, false)
MSL_VECTOR_OPERATOR(/, T, false) MSL_VECTOR_OPERATOR(%, T, false) MSL_VECTOR_OPERATOR(&, T, false)
MSL_VECTOR_OPERATOR(|, T, false) MSL_VECTOR_OPERATOR(^, T, false)
MSL_VECTOR_OPERATOR(<<, T, true) MSL_VECTOR_OPERATOR(>>, T, true)
MSL_VECTOR_OPERATOR(==, bool, false) MSL_VECTOR_OPERATOR(!=, bool, false) MSL_VECTOR_OPERATOR(<, bool, false)
MSL_VECTOR_OPERATOR(>, bool, false) MSL_VECTOR_OPERATOR(<=, bool, false) MSL_VECTOR_OPERATOR(>=, bool, false)
MSL_VECTOR_OPERATOR(&&, bool, false) MSL_VECTOR_OPERATOR(||, bool, false)
#undef MSL_VECTOR_OPERATOR

#define MSL_VECTOR_PREFIX(op, Result) \
  template <class T, int N, bool P> MSL_INLINE constexpr auto operator op(Vector<T, N, P> a) { MSL_RETURN_EACH(Result, N, op a[i]) }
MSL_VECTOR_PREFIX(+, T) MSL_VECTOR_PREFIX(-, T) MSL_VECTOR_PREFIX(~, T) MSL_VECTOR_PREFIX(!, bool)
#undef MSL_VECTOR_PREFIX

// A thread attribute, as the type that the kernel's signature gives it.
MSL_INLINE uint attribute(uint value) { return value; }
template <class XYZ> MSL_INLINE Vector<uint, 3> attribute(XYZ value) { return {value.x, value.y, value.z}; }

}  // namespace msl::detail

namespace msl {

namespace metal {
template <class T, int N> using vec = detail::Vector<T, N, false>;
template <class T, int N> using packed_vec = detail::Vector<T, N, true>;
}  // namespace metal

#define MSL_VECTOR_NAMES(T, n) using T##n = vec<T, n>; using packed_##T##n = packed_vec<T, n>;
#define MSL_VECTORS(T) MSL_VECTOR_NAMES(T, 2) MSL_VECTOR_NAMES(T, 3) MSL_VECTOR_NAMES(T, 4)
MSL_VECTORS(bool) MSL_VECTORS(uchar) MSL_VECTORS(short) MSL_VECTORS(ushort) MSL_VECTORS(int) MSL_VECTORS(uint)
MSL_VECTORS(char) MSL_VECTORS(long) MSL_VECTORS(ulong) MSL_VECTORS(float) MSL_VECTORS(bfloat)
// Not through MSL_VECTORS, which would expand `half` where that is a macro.
MSL_VECTOR_NAMES(half, 2) MSL_VECTOR_NAMES(half, 3) MSL_VECTOR_NAMES(half, 4)
#undef MSL_VECTORS
#undef MSL_VECTOR_NAMES

}  // namespace msl
