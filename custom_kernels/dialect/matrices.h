// MSL's small matrices, from float2x2 to half4x4. They are named and indexed by column first.
#pragma once

namespace msl::metal {

template <class T, int Columns, int Rows = Columns>
struct matrix {
  static_assert(detail::one_of<T, float, half>, "a matrix holds float or half");
  using Column = vec<T, Rows>;

  Column columns[Columns];

  matrix() = default;

  template <class U, enable_if_t<detail::scalar<U>, int> = 0>
  MSL_INLINE constexpr explicit matrix(U diagonal) : columns{} {
    for (int i = 0; i < Columns && i < Rows; ++i) columns[i][i] = T(diagonal);
  }

  MSL_INLINE constexpr matrix(Column a, Column b) : columns{a, b} { static_assert(Columns == 2, "a column is missing"); }
  MSL_INLINE constexpr matrix(Column a, Column b, Column c) : columns{a, b, c} { static_assert(Columns == 3, "a column is missing"); }
  MSL_INLINE constexpr matrix(Column a, Column b, Column c, Column d) : columns{a, b, c, d} {}

  template <class... U, enable_if_t<sizeof...(U) == Columns * Rows && (detail::scalar<U> && ...), int> = 0>
  MSL_INLINE constexpr matrix(U... elements) : columns{} {
    int i = 0;
    ((columns[i / Rows][i % Rows] = T(elements), ++i), ...);
  }

  template <class U>
  MSL_INLINE constexpr explicit matrix(matrix<U, Columns, Rows> other) : columns{} {
    for (int i = 0; i < Columns; ++i) columns[i] = Column(other[i]);
  }

  MSL_INLINE constexpr auto& operator[](int i) { return columns[i]; }
  MSL_INLINE constexpr Column operator[](int i) const { return columns[i]; }

#define MSL_UPDATE(op) \
  template <class B> MSL_INLINE constexpr matrix& operator op##=(B other) { return *this = *this op other; }
  MSL_UPDATE(+) MSL_UPDATE(-) MSL_UPDATE(*) MSL_UPDATE(/)
#undef MSL_UPDATE
};

template <class T, int C, int R, bool Packed>
MSL_INLINE constexpr vec<T, R> operator*(matrix<T, C, R> m, detail::Vector<T, C, Packed> column) {
  vec<T, R> sum = m[0] * column[0];
  for (int i = 1; i < C; ++i) sum += m[i] * column[i];
  return sum;
}

template <class T, int C, int R, bool Packed>
MSL_INLINE constexpr vec<T, C> operator*(detail::Vector<T, R, Packed> row, matrix<T, C, R> m) {
  MSL_RETURN_EACH(T, C, dot(row, m[i]))
}

// Returns the matrix of C columns and R rows whose column `i` is the given expression.
#define MSL_RETURN_COLUMNS(C, R, ...)                      \
  matrix<T, C, R> each{};                                  \
  for (int i = 0; i < C; ++i) each[i] = __VA_ARGS__;       \
  return each;
#define MSL_MATRIX_FUNCTION template <class T, int C, int R> MSL_INLINE constexpr auto
#define MSL_SCALING template <class T, int C, int R, class S, enable_if_t<detail::scalar<S>, int> = 0> MSL_INLINE constexpr auto

MSL_MATRIX_FUNCTION operator+(matrix<T, C, R> a, matrix<T, C, R> b) { MSL_RETURN_COLUMNS(C, R, a[i] + b[i]) }
MSL_MATRIX_FUNCTION operator-(matrix<T, C, R> a, matrix<T, C, R> b) { MSL_RETURN_COLUMNS(C, R, a[i] - b[i]) }
MSL_MATRIX_FUNCTION operator-(matrix<T, C, R> a) { MSL_RETURN_COLUMNS(C, R, -a[i]) }
MSL_SCALING operator*(matrix<T, C, R> a, S factor) { MSL_RETURN_COLUMNS(C, R, a[i] * factor) }
MSL_SCALING operator*(S factor, matrix<T, C, R> a) { return a * factor; }
MSL_SCALING operator/(matrix<T, C, R> a, S divisor) { MSL_RETURN_COLUMNS(C, R, a[i] / divisor) }

template <class T, int C, int R, int K>
MSL_INLINE constexpr auto operator*(matrix<T, K, R> a, matrix<T, C, K> b) { MSL_RETURN_COLUMNS(C, R, a * b[i]) }

#undef MSL_RETURN_COLUMNS
#undef MSL_SCALING

MSL_MATRIX_FUNCTION transpose(matrix<T, C, R> a) {
  matrix<T, R, C> result{};
  for (int i = 0; i < C * R; ++i) result[i % R][i / R] = a[i / R][i % R];
  return result;
}
#undef MSL_MATRIX_FUNCTION

// Expanded along the first row.
template <class T, int N>
MSL_INLINE constexpr T determinant(matrix<T, N, N> a) {
  if constexpr (N == 2) {
    return a[0][0] * a[1][1] - a[1][0] * a[0][1];
  } else {
    T sum = 0;
    for (int without = 0; without < N; ++without) {
      matrix<T, N - 1> rest{};
      for (int column = 0; column < N - 1; ++column)
        for (int row = 0; row < N - 1; ++row) rest[column][row] = a[column + (column >= without)][row + 1];
      sum += T(without % 2 ? -1 : 1) * a[without][0] * determinant(rest);
    }
    return sum;
  }
}

#define MSL_MATRIX_NAMES(C, R) using float##C##x##R = matrix<float, C, R>; using half##C##x##R = matrix<half, C, R>;
#define MSL_MATRICES(C) MSL_MATRIX_NAMES(C, 2) MSL_MATRIX_NAMES(C, 3) MSL_MATRIX_NAMES(C, 4)
MSL_MATRICES(2) MSL_MATRICES(3) MSL_MATRICES(4)
#undef MSL_MATRICES
#undef MSL_MATRIX_NAMES

}  // namespace msl::metal
