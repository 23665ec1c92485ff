{
  global: fusecomm_mpi_start;
  local: *;
};
