program sums
  implicit none
  include 'mpif.h'
  integer :: error, ranks, request, count
  double precision :: total(2)
  call MPI_Init(error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  total = [1d0, 2d0]
  call MPI_Allreduce(MPI_IN_PLACE, total, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  call MPI_Iallreduce(1, count, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  if (count /= ranks .or. total(2) /= 2 * ranks) stop 3
  call MPI_Finalize(error)
end program
